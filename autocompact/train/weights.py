"""From groups of graded episodes to a batch."""

from collections.abc import Sequence
from functools import partial
from itertools import islice

from autocompact.config import Config
from autocompact.cost import Meter
from autocompact.data.advantages import advantages, is_masked
from autocompact.data.segments import Segment, segments
from autocompact.episode import Episode, Message
from autocompact.train.batch import Row
from autocompact.train.credit import credits


def weigh(
    groups: Sequence[Sequence[Episode]], version: int, config: Config | None = None
) -> tuple[list[Row], int]:
    """The rows to learn from, and the number of sampled tokens that the loss is a mean over.

    A group may hold forks. They only serve to judge their parents' choices.
    """
    config = config or Config()
    settings, reward = config.grpo, partial(_reward, config)
    trained = []
    for group in groups:
        own = [episode for episode in group if not episode.fork]
        found = advantages([*map(reward, own)], bool(settings.cost_weight))
        for episode, advantage in zip(own, found, strict=True):
            size = sum(len(exchange.reply.ids or ()) for exchange in episode.exchanges)
            if size and advantage is not None and not is_masked(episode.reason, settings):
                credit = credits(episode, group, settings.fork_rate, reward)
                trained.append((episode, advantage, credit, size))
    tokens = sum(size for *_, size in trained)
    rows: list[Row] = []
    for episode, advantage, credit, size in trained:
        share = tokens / (len(trained) * size) if settings.loss == "episode_mean" else 1.0
        if advantage or settings.kl or any(credit.values()):
            rows += [_row(each, advantage, credit, share, version) for each in segments(episode)]
    # Rows with no advantage have no gradient, but one may be needed to measure the sampler's gap.
    if not any(any(row.current or ()) for row in rows):
        silent = (row for episode, *_ in trained for row in unweighted_rows(episode, version))
        rows += islice((row for row in silent if any(row.current or ())), 1)
    return rows, tokens


def _reward(config: Config, episode: Episode) -> float | None:
    if episode.reward is None or not config.grpo.cost_weight:
        return episode.reward
    return episode.reward - config.grpo.cost_weight * Meter(episode, config).total()


def unweighted_rows(episode: Episode, version: int) -> list[Row]:
    return [_row(segment, 0.0, {}, 0.0, version) for segment in segments(episode)]


def _row(
    segment: Segment, advantage: float, credit: dict[Message, float], share: float, version: int
) -> Row:
    length = len(segment.ids)
    weights, shares, logprobs = ([0.0] * length for _ in range(3))
    current = [False] * length
    for exchange, span in segment.replies:
        reply = exchange.reply
        if reply.logprobs is None or reply.versions is None:
            raise ValueError("GRPO trains only on tokens that the policy sampled")
        weights[span] = [credit.get(reply, advantage) * share] * len(reply.logprobs)
        shares[span] = [share] * len(reply.logprobs)
        logprobs[span] = reply.logprobs
        current[span] = [sampled_by == version for sampled_by in reply.versions]
    return Row(segment.ids, weights, logprobs, current, shares)
