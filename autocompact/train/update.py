"""The update step that SFT and GRPO share on both runtimes. It needs only torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

MAX_RATIO = 2.0
_MAX_DRIFT = 10.0  # Keeps one token's KL estimate finite.
SUMS = 4  # The length of `micro_batch_loss`'s second result.
_CHUNK_LOGITS = 1 << 27


@dataclass(frozen=True)
class Row:
    """A segment as the learner sees it. Every list has one item per token."""

    ids: list[int]
    weights: list[float]  # The advantage, or 1 in SFT; 0 where the token is not trained.
    logprobs: list[float] | None = None  # The sampler's. SFT has none.
    current: list[bool] | None = None  # Sampled by the weights that are being updated.
    shares: list[float] | None = None  # The weights without their advantage, for the KL term.


@dataclass(frozen=True)
class Batch:
    rows: list[Row]
    tokens: int  # The loss's denominator: it also counts sampled tokens whose advantage is 0.
    learning_rate: float
    temperature: float = 1.0
    kl: float = 0.0


PADDING = Row([0, 0], [0.0, 0.0])


def plan(rows: Sequence[Row], max_tokens: int, ranks: int = 1) -> list[list[list[Row]]]:
    """Each rank's micro-batches. ZeRO-3 needs the same number on all, so padding fills up."""
    shares: list[list[list[Row]]] = [[] for _ in range(ranks)]
    for index, row in enumerate(sorted(rows, key=lambda row: -len(row.ids))):
        share = shares[index % ranks]
        if not share or (len(share[-1]) + 1) * len(share[-1][0].ids) > max_tokens:
            share.append([])
        share[-1].append(row)
    passes = max(1, *map(len, shares))
    return [share + [[PADDING]] * (passes - len(share)) for share in shares]


def micro_batch_loss(
    model: Callable[..., Any],
    rows: Sequence[Row],
    batch: Batch,
    device: torch.device,
    reference: Callable[..., Any] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """These rows' part of the batch's loss, and sums for `metrics`, to be added over the batch."""
    width = max(len(row.ids) for row in rows)

    def padded(columns: Sequence[Sequence[float] | None], dtype: torch.dtype) -> torch.Tensor:
        table = [[*(column or ()), *[0] * (width - len(column or ()))] for column in columns]
        return torch.tensor(table, dtype=dtype, device=device)

    ids = padded([row.ids for row in rows], torch.long)
    weights = padded([row.weights for row in rows], torch.float32)
    current = padded([row.current for row in rows], torch.bool)
    shares = padded([row.shares if batch.kl else None for row in rows], torch.float32)
    needed = ((weights != 0) | (shares != 0) | current).any(0)
    needed[0], needed[-1] = False, True  # Nothing predicts token 0; a padding row needs one.
    targets = needed.nonzero()[:, 0]

    def logprobs_of(model: Callable[..., Any]) -> torch.Tensor:
        # Padding is on the right, where causal attention never looks.
        logits = model(input_ids=ids, logits_to_keep=targets - 1, use_cache=False).logits
        return _logprobs(logits, ids[:, targets], batch.temperature)

    with torch.no_grad():
        starting = logprobs_of(reference) if reference and batch.kl else None
    logprobs = logprobs_of(model)
    weights, current = weights[:, targets], current[:, targets]
    gap = torch.zeros_like(logprobs)
    if rows[0].logprobs is not None:
        gap = logprobs.detach() - padded([row.logprobs for row in rows], torch.float32)[:, targets]
    loss = -(weights * gap.exp().clamp(max=MAX_RATIO) * logprobs).sum() / batch.tokens
    kl = torch.zeros_like(loss)
    if starting is not None:
        drift = (starting - logprobs).clamp(max=_MAX_DRIFT)
        kl = (shares[:, targets] * (drift.exp() - drift - 1)).sum() / batch.tokens
        loss = loss + batch.kl * kl
    return loss, torch.stack([loss, gap[current].abs().sum(), current.sum(), kl]).detach()


def _logprobs(logits: torch.Tensor, ids: torch.Tensor, temperature: float) -> torch.Tensor:
    """In chunks: float32 copies of a long example's logits would take tens of gigabytes."""

    def losses(logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return cross_entropy(logits.float() / temperature, ids, reduction="none")

    size = max(1, _CHUNK_LOGITS // logits.shape[-1])
    compute = losses if ids.numel() <= size else partial(checkpoint, losses, use_reentrant=False)
    parts = map(compute, logits.flatten(0, 1).split(size), ids.flatten().split(size))
    return -torch.cat(list(parts)).view_as(ids)


@torch.no_grad()
def summed_loss(
    model: Callable[..., Any], passes: Sequence[Sequence[Row]], batch: Batch, device: torch.device
) -> float:
    return sum(micro_batch_loss(model, rows, batch, device)[0].item() for rows in passes)


def metrics(sums: torch.Tensor, grad_norm: float, batch: Batch) -> dict[str, float | None]:
    loss, gap, measured, kl = sums.tolist()
    found = {"loss": loss, "grad_norm": grad_norm, "gap": gap / measured if measured else None}
    return found | {"kl": kl} if batch.kl else found
