"""Log-probabilities from the output layer, a chunk of tokens at a time."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial

import torch
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

_CHUNK_LOGITS = 1 << 28
# While this holds the ids to score and a temperature, a prepared head returns their
# log-probabilities in place of logits.
SCORING: ContextVar[tuple[torch.Tensor, float]] = ContextVar("scoring")


def prepare_head(head: torch.nn.Linear) -> None:
    """Make the output layer return log-probabilities while `SCORING` is set.

    All chunks run in one call of the module, as ZeRO-3 needs the same calls on every rank.
    """
    head.forward = partial(_forward, head)  # type: ignore[method-assign]


def _forward(head: torch.nn.Linear, hidden: torch.Tensor) -> torch.Tensor:
    project = partial(type(head).forward, head)
    if scoring := SCORING.get(None):
        return logprobs(hidden[0], *scoring, head.out_features, project)
    return project(hidden)


def logprobs(
    inputs: torch.Tensor,
    ids: torch.Tensor,
    temperature: float,
    vocabulary: int,
    project: Callable[[torch.Tensor], torch.Tensor] = lambda logits: logits,
) -> torch.Tensor:
    """Return the log-probability of each id, without holding all of the logits at once.

    `project` turns a chunk of `inputs` into logits. By default the inputs are logits already.
    """

    def losses(inputs: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        logits = project(inputs).float()
        scaled = logits if temperature == 1 else logits / temperature
        return cross_entropy(scaled, ids, reduction="none")

    size = max(1, _CHUNK_LOGITS // vocabulary)
    *earlier, last = zip(inputs.split(size), ids.split(size), strict=True)
    # The last chunk's backward pass comes first, so keeping its logits adds nothing to the peak.
    parts = [checkpoint(losses, *chunk, use_reentrant=False) for chunk in earlier]
    return -torch.cat([*parts, losses(*last)])
