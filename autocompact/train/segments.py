"""An episode as the learner reads it: stretches of token ids whose context only grows."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from autocompact.episode import Episode, Exchange


@dataclass
class Segment:
    ids: list[int] = field(default_factory=list)
    # Each reply that was made in this segment, and where its ids lie. Carried turns and a
    # carried summary are part of a prompt, so they are not among these.
    replies: list[tuple[Exchange, slice]] = field(default_factory=list)

    def extend(self, added: list[int], reply: list[int], exchange: Exchange) -> None:
        start = len(self.ids) + len(added)
        self.ids += added + reply
        self.replies.append((exchange, slice(start, len(self.ids))))


def segments(episode: Episode) -> Iterator[Segment]:
    """From the recorded ids alone: nothing is tokenized."""
    segment = Segment()
    for exchange in episode.exchanges:
        if exchange.call.prompt_ids is None or exchange.reply.ids is None:
            raise ValueError(f"{episode.start.id} has no token ids")
        if segment.ids and not exchange.call.extends:
            yield segment
            segment = Segment()
        segment.extend(exchange.call.prompt_ids, exchange.reply.ids, exchange)
    if segment.ids:
        yield segment
