"""GRPO's advantages. The episode is the unit, never the segment."""

import statistics
from collections.abc import Sequence

from autocompact.config import GrpoConfig


def advantages(
    rewards: Sequence[float | None], costs: Sequence[float] = (), cost_weight: float = 0
) -> list[float | None]:
    """An error has no reward, so it has no advantage and no part in the baseline."""
    if cost_weight:
        pairs = zip(rewards, costs, strict=True)
        rewards = [None if reward is None else reward - cost_weight * usd for reward, usd in pairs]
    graded = [reward for reward in rewards if reward is not None]
    if len(graded) < 2:
        return [None if reward is None else 0.0 for reward in rewards]
    mean, spread = statistics.fmean(graded), statistics.stdev(graded) + 1e-6
    # Or a cent's difference between equal outcomes would weigh as much as a success.
    if cost_weight:
        spread = max(spread, len(graded) ** -0.5)  # The least that mixed outcomes have.
    return [None if reward is None else (reward - mean) / spread for reward in rewards]


def is_masked(reason: str | None, settings: GrpoConfig) -> bool:
    """The episode counts in its group's baseline, and its tokens are not trained."""
    return settings.mask_unfinished and reason != "submitted"
