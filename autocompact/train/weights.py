"""From groups of graded episodes to a batch."""

from collections.abc import Sequence
from itertools import islice

from autocompact.config import Config
from autocompact.cost import Meter
from autocompact.data.advantages import advantages, is_masked
from autocompact.data.segments import Segment, segments
from autocompact.episode import Episode
from autocompact.train.batch import Row


def weigh(
    groups: Sequence[Sequence[Episode]], version: int, config: Config | None = None
) -> tuple[list[Row], int]:
    """The rows to learn from, and the number of sampled tokens that the loss is a mean over."""
    config = config or Config()
    settings = config.grpo
    trained = [
        (episode, advantage, size)
        for group in groups
        for episode, advantage in zip(group, _advantages(group, config), strict=True)
        if advantage is not None
        and not is_masked(episode.reason, settings)
        and (size := sum(len(exchange.reply.ids or ()) for exchange in episode.exchanges))
    ]
    tokens = sum(size for _, _, size in trained)
    rows: list[Row] = []
    for episode, advantage, size in trained:
        share = tokens / (len(trained) * size) if settings.loss == "episode_mean" else 1.0
        if advantage or settings.kl:
            rows += [_row(segment, advantage, share, version) for segment in segments(episode)]
    # Rows with no advantage have no gradient, but one may be needed to measure the sampler's gap.
    if not any(any(row.current or ()) for row in rows):
        silent = (row for episode, _, _ in trained for row in unweighted_rows(episode, version))
        rows += islice((row for row in silent if any(row.current or ())), 1)
    return rows, tokens


def _advantages(group: Sequence[Episode], config: Config) -> list[float | None]:
    weight = config.grpo.cost_weight
    costs = [Meter(episode, config).total() if weight else 0.0 for episode in group]
    share = config.grpo.unsubmitted_reward
    rewards = [e.reward and e.reward * (1 if e.reason == "submitted" else share) for e in group]
    return advantages(rewards, costs, weight)


def unweighted_rows(episode: Episode, version: int) -> list[Row]:
    return [_row(segment, 0.0, 0.0, version) for segment in segments(episode)]


def _row(segment: Segment, advantage: float, share: float, version: int) -> Row:
    length = len(segment.ids)
    weights, shares, logprobs = ([0.0] * length for _ in range(3))
    current = [False] * length
    for exchange, span in segment.replies:
        reply = exchange.reply
        if reply.logprobs is None or reply.versions is None:
            raise ValueError("GRPO trains only on tokens that the policy sampled")
        weights[span] = [advantage * share] * len(reply.logprobs)
        shares[span] = [share] * len(reply.logprobs)
        logprobs[span] = reply.logprobs
        current[span] = [sampled_by == version for sampled_by in reply.versions]
    return Row(segment.ids, weights, logprobs, current, shares)
