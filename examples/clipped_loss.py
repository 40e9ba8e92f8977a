"""A loss: PPO's clipped objective, in place of the default policy gradient.

    autocompact run grpo_swegym grpo.loss=examples/clipped_loss.py:ClippedLoss

Each batch gets one optimizer step, so a token that the present weights sampled has a ratio of
about 1. The clip acts on the tokens of older weights, which `grpo.max_staleness` allows.
"""

from dataclasses import dataclass

import torch

from autocompact import Tokens


@dataclass(frozen=True)
class ClippedLoss:
    """Gives no gradient to a token whose probability has already moved far enough."""

    low: float = 0.2  # With a negative advantage, the ratio is pushed no lower than 1 - low.
    high: float = 0.2  # With a positive advantage, it is pushed no higher than 1 + high.

    needs_advantage = True  # An advantage of 0 gives no gradient, so the learner may skip it.

    def __call__(self, tokens: Tokens) -> torch.Tensor:
        """Return one loss for each token. The learner takes the mean over the whole batch."""
        ratio = tokens.log_ratio.exp()
        clipped = ratio.clamp(1 - self.low, 1 + self.high)
        return -torch.minimum(ratio * tokens.advantages, clipped * tokens.advantages)
