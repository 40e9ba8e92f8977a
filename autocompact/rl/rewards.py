"""From grades to rewards, and from a group's rewards to its advantages."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Protocol

from autocompact.config import ConversationConfig, GrpoConfig
from autocompact.episode import Episode
from autocompact.errors import UserError
from autocompact.records.cost import Meter
from autocompact.utils import plugins


class Reward(Protocol):
    """A function that reshapes an episode's reward. Any callable of this form serves."""

    def __call__(self, episode: Episode, reward: float, /) -> float:
        """Return the new reward of a graded episode.

        `reward` is the value so far: 1 if the episode is resolved and 0 if not, after
        `grpo.unsubmitted_reward` and `grpo.cost_weight` have been applied.
        """


@dataclass(frozen=True)
class UnsubmittedPenalty:
    """Scales the reward of an episode that ended at a limit, without calling `submit()`."""

    factor: float

    def __call__(self, episode: Episode, reward: float) -> float:
        """Return the reward, scaled unless the episode submitted."""
        return reward if episode.reason == "submitted" else reward * self.factor


@dataclass(frozen=True)
class CostPenalty:
    """Subtracts `weight` for each USD that the episode's model calls cost."""

    weight: float
    config: ConversationConfig

    def __call__(self, episode: Episode, reward: float) -> float:
        """Return the reward less the weighted cost."""
        return reward - self.weight * Meter(episode, self.config).total()


def load_shaping(settings: GrpoConfig, config: ConversationConfig) -> list[Reward]:
    """Return the functions that reshape the 0/1 outcome, in order. By default none changes it."""
    shaping: list[Reward] = [UnsubmittedPenalty(settings.unsubmitted_reward)]
    if settings.cost_weight:
        shaping.append(CostPenalty(settings.cost_weight, config))
    if settings.reward:
        shaping.append(plugins.function(settings.reward, "grpo.reward", "episode", "reward"))
    return shaping


def reward_of(episode: Episode, shaping: Sequence[Reward]) -> float | None:
    """Return the reward that is trained on, or None if an error left the episode with no grade."""
    if (reward := episode.reward) is None:
        return None
    for reshape in shaping:
        value: object = reshape(episode, reward)
        if not (isinstance(value, Real) and math.isfinite(value)):
            raise UserError(
                f"grpo.reward gave {value!r} for {episode.start.id}, not a finite number"
            )
        reward = float(value)
    return reward


def advantages(rewards: Sequence[float | None], settings: GrpoConfig) -> list[float | None]:
    """Return each episode's advantage: its reward less the group's mean, over the deviation.

    The episode is the unit, however many segments it has. An error has no reward, so it gets no
    advantage and has no part in the baseline.
    """
    graded = [reward for reward in rewards if reward is not None]
    if len(graded) < 2:
        return [None if reward is None else 0.0 for reward in rewards]
    floor = settings.min_std
    if floor is None:
        # Floor the deviation, so that a tiny cost difference is not scaled up to a full advantage.
        floor = len(graded) ** -0.5 if settings.cost_weight else 0
    # `mean` is exact, so that equal rewards give advantages of exactly 0.
    mean, deviation = statistics.mean(graded), max(statistics.stdev(graded) + 1e-6, floor)
    return [None if reward is None else (reward - mean) / deviation for reward in rewards]


def is_masked(reason: str | None, settings: GrpoConfig) -> bool:
    """Return whether an episode that ended so counts in the baseline, but is not trained on."""
    return settings.mask_unfinished and reason != "submitted"
