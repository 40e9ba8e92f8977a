"""What the learner is given. Like all of the update step, it needs only torch and transformers."""

from dataclasses import dataclass
from functools import cached_property

KEPT_SHARE = 0.15  # Of a device's memory, for attention outputs that are not recomputed.


@dataclass(frozen=True)
class Row:
    """A segment as the learner sees it. Every list has one item per token."""

    ids: list[int]
    weights: list[float]  # The advantage, or 1 in SFT; 0 where the token is not trained.
    logprobs: list[float] | None = None  # The sampler's. SFT has none.
    current: list[bool] | None = None  # Sampled by the weights that are being updated.
    shares: list[float] | None = None  # The weights without their advantage, for the KL term.

    @cached_property
    def read(self) -> int:
        """The tokens that the model has to read: all before the last one that counts."""
        columns = [column for column in (self.weights, self.current, self.shares) if column]
        places = range(len(self.ids) - 1, 0, -1)
        return next((place for place in places if any(c[place] for c in columns)), 0)


@dataclass(frozen=True)
class Batch:
    rows: list[Row]
    tokens: int  # The loss's denominator: it also counts sampled tokens whose advantage is 0.
    learning_rate: float
    temperature: float = 1.0
    kl: float = 0.0


PADDING = Row([0, 0], [0.0, 0.0])
