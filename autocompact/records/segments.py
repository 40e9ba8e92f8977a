"""An episode as the learner reads it: stretches whose context only grows."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from autocompact.episode import Episode, Exchange, Message, begins_with


@dataclass
class Segment:
    ids: list[int] = field(default_factory=list)
    # Each reply that was made in this segment, and where its ids lie. Carried turns and a
    # carried summary are part of a prompt, so they are not among these.
    replies: list[tuple[Exchange, slice]] = field(default_factory=list)

    def mask(self, replies: Collection[Message]) -> list[int]:
        mask = [0] * len(self.ids)
        for exchange, span in self.replies:
            if exchange.reply in replies:
                mask[span] = [1] * (span.stop - span.start)
        return mask


def split_exchanges(episode: Episode) -> list[list[Exchange]]:
    """By ids where the policy has them, and otherwise by messages."""
    stretches: list[list[Exchange]] = []
    known: list[Message] = []
    for exchange in episode.exchanges:
        extends = exchange.call.extends
        if exchange.call.prompt_ids is None:
            context = episode.resolve(exchange.call.context)
            extends, known = begins_with(context, known), [*context, exchange.reply]
        if not (stretches and extends):
            stretches.append([])
        stretches[-1].append(exchange)
    return stretches


def with_ids(exchanges: Sequence[Exchange]) -> Segment:
    """From the recorded ids alone: nothing is tokenized."""
    segment = Segment()
    for exchange in exchanges:
        added, reply = exchange.call.prompt_ids, exchange.reply.ids
        if added is None or reply is None:
            raise ValueError("the episode has no token ids")
        start = len(segment.ids) + len(added)
        segment.ids += added + reply
        segment.replies.append((exchange, slice(start, len(segment.ids))))
    return segment


def segments(episode: Episode) -> Iterator[Segment]:
    return map(with_ids, split_exchanges(episode))
