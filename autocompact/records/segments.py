"""Splits an episode into segments, the sequences that the learner trains on.

A segment is a stretch of model calls in which the context only grows. A compaction starts a new
one.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from autocompact.episode import Episode, Exchange, Message, begins_with


@dataclass
class Segment:
    """The token ids of one segment, and where its replies lie among them."""

    ids: list[int] = field(default_factory=list)
    # Each reply that was made in this segment, with the slice of `ids` that it fills. Turns and a
    # summary carried over from an earlier segment are part of the prompt, and are not listed.
    replies: list[tuple[Exchange, slice]] = field(default_factory=list)

    def mask(self, replies: Collection[Message]) -> list[int]:
        """Return a loss mask that is 1 on the tokens of these replies, and 0 elsewhere."""
        mask = [0] * len(self.ids)
        for exchange, span in self.replies:
            if exchange.reply in replies:
                mask[span] = [1] * (span.stop - span.start)
        return mask


def split_exchanges(episode: Episode) -> list[list[Exchange]]:
    """Return the episode's exchanges, grouped by segment.

    Prompts are compared by their token ids if the policy gives any, and otherwise by their
    messages.
    """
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
    """Build a segment from its exchanges' recorded token ids, without tokenizing anything."""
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
    """Return an iterator over the episode's segments. The episode must have token ids."""
    return map(with_ids, split_exchanges(episode))
