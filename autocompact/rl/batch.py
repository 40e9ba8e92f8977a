"""What the learner is given for one update. It imports no library, so any trainer can use it."""

from dataclasses import dataclass, field
from functools import cached_property

from autocompact.rl.loss import Loss, PolicyGradient


@dataclass(frozen=True)
class Sample:
    """One segment of an episode, as a trainer reads it. Each list has one item for each token.

    Within a segment the context only grows, so an episode with two compactions gives three
    samples. They share the episode's advantage, and each sampled token is trained in one of them.
    """

    ids: list[int]  # The prompt, and then each reply and each result, exactly as they were sampled.
    loss_mask: list[int]  # 1 where the model wrote the token in this segment, and 0 elsewhere.
    logprobs: list[float] | None = None  # The sampler's, and 0 outside the mask. SFT has none.
    advantage: float = 1.0  # With 1 and no `logprobs`, the loss is SFT's.
    weight: float = 1.0  # It scales the loss. `episode_mean` gives a short episode more.
    on_policy: list[bool] | None = None  # True where the weights being updated sampled the token.
    episode: str = ""  # The id of the episode that it comes from.
    reward: float | None = None  # That episode's reward.

    @cached_property
    def input_length(self) -> int:
        """The number of tokens that the model has to read: all before the last one that counts."""
        columns = [self.loss_mask if self.weight else None, self.on_policy]
        places = range(len(self.ids) - 1, 0, -1)
        return next((place for place in places if any(c[place] for c in columns if c)), 0)


@dataclass(frozen=True)
class Batch:
    """The samples of one optimizer step, and the settings of its loss."""

    samples: list[Sample]
    tokens: int  # The loss's denominator. It also counts tokens whose advantage is 0.
    learning_rate: float
    temperature: float = 1.0  # The sampler's, so that the learner sees the same distribution.
    kl: float = 0.0  # The weight of the KL penalty.
    loss: Loss = field(default_factory=PolicyGradient)


PADDING = Sample([0, 0], [0, 0])  # A rank that has no work runs this, to keep in step.
