"""The loss of each trained token, and the loss of the batch."""

from __future__ import annotations  # The update benchmark runs this file on Python 3.12.

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Protocol

from autocompact.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

MAX_RATIO = 2.0
_MAX_LOG_RATIO = 10.0  # This keeps one token's KL estimate finite.


@dataclass(frozen=True)
class Tokens:
    """The trained tokens of one micro-batch. Each tensor is flat, with one float for each token."""

    logprobs: Tensor  # Under the learner's weights. Only these have a gradient.
    sampler_logprobs: Tensor  # Under the weights that sampled each token.
    advantages: Tensor  # The advantage of the episode that each token belongs to.

    @property
    def log_ratio(self) -> Tensor:
        """The log of the importance ratio: the learner's probability over the sampler's."""
        return self.logprobs - self.sampler_logprobs


class Loss(Protocol):
    """A function that gives each trained token its loss. Any callable of this form serves.

    Two attributes are optional. With `per_episode = True`, each episode counts equally in the mean,
    and otherwise each token does. With `needs_advantage = True`, episodes whose advantage is 0 are
    not passed through the model.
    """

    def __call__(self, tokens: Tokens, /) -> Tensor:
        """Return one loss for each token. The learner takes the mean over the whole batch."""


@dataclass(frozen=True)
class PolicyGradient:
    """The default loss: -advantage * min(ratio, 2) * log-probability, for each token.

    The importance ratio corrects for tokens that older weights sampled. There is no PPO clip, as
    each batch gets one optimizer step.
    """

    per_episode: bool = False
    needs_advantage: ClassVar[bool] = True

    def __call__(self, tokens: Tokens) -> Tensor:
        """Return each token's loss. No gradient flows through the ratio."""
        ratio = tokens.log_ratio.detach().exp().clamp(max=MAX_RATIO)
        return -(tokens.advantages * ratio * tokens.logprobs)


LOSSES = {"token_mean": PolicyGradient(), "episode_mean": PolicyGradient(per_episode=True)}


def mean_loss(loss: Loss, tokens: Tokens, weights: Tensor, batch_tokens: int) -> Tensor:
    """Return a micro-batch's part of the batch's loss.

    The denominator counts the whole batch, so the gradient does not depend on how that is cut up.
    """
    losses = loss(tokens)
    if getattr(losses, "shape", None) != weights.shape or (
        tokens.logprobs.requires_grad and not losses.requires_grad
    ):
        raise UserError("grpo.loss must return one loss for each token, made from tokens.logprobs")
    return (weights * losses).sum() / batch_tokens


def mean_kl(logprobs: Tensor, reference: Tensor, weights: Tensor, batch_tokens: int) -> Tensor:
    """Return a micro-batch's part of the KL divergence from the reference (the k3 estimate)."""
    log_ratio = (reference - logprobs).clamp(max=_MAX_LOG_RATIO)
    return (weights * (log_ratio.exp() - log_ratio - 1)).sum() / batch_tokens
