"""From groups of graded episodes to a batch. The episode is the unit, never the segment."""

import statistics
from collections.abc import Sequence

from autocompact.data.segments import Segment, segments
from autocompact.episode import Episode
from autocompact.train.update import Row


def advantages(rewards: Sequence[float | None]) -> list[float | None]:
    """An error has no reward, so it has no advantage and no part in the baseline."""
    graded = [reward for reward in rewards if reward is not None]
    if len(graded) < 2:
        return [None if reward is None else 0.0 for reward in rewards]
    mean, spread = statistics.fmean(graded), statistics.stdev(graded) + 1e-6
    return [None if reward is None else (reward - mean) / spread for reward in rewards]


def weigh(groups: Sequence[Sequence[Episode]], version: int) -> tuple[list[Row], int]:
    """The rows to learn from, and the number of sampled tokens that the loss is a mean over."""
    rows: list[Row] = []
    silent: list[Row] = []
    tokens = 0
    for group in groups:
        for episode, advantage in zip(group, advantages([e.reward for e in group]), strict=True):
            if advantage is None:
                continue
            for segment in segments(episode):
                tokens += sum(span.stop - span.start for _, span in segment.replies)
                (rows if advantage else silent).append(_row(segment, advantage, version))
    # Rows with no advantage have no gradient, but one may be needed to measure the sampler's gap.
    if not any(any(row.current or ()) for row in rows):
        rows += [row for row in silent if any(row.current or ())][:1]
    return rows, tokens


def _row(segment: Segment, advantage: float, version: int) -> Row:
    length = len(segment.ids)
    weights, logprobs, current = [0.0] * length, [0.0] * length, [False] * length
    for exchange, span in segment.replies:
        reply = exchange.reply
        if reply.logprobs is None or reply.versions is None:
            raise ValueError("GRPO trains only on tokens that the policy sampled")
        weights[span] = [advantage] * len(reply.logprobs)
        logprobs[span] = reply.logprobs
        current[span] = [sampled_by == version for sampled_by in reply.versions]
    return Row(segment.ids, weights, logprobs, current)
