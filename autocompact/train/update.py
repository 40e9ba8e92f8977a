"""The loss that SFT and GRPO share on both runtimes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autocompact.train import head
from autocompact.train.attention import Layout
from autocompact.train.batch import Batch, Row
from autocompact.train.packing import Packed, pack
from autocompact.train.route import Route

MAX_RATIO = 2.0
_MAX_DRIFT = 10.0  # Keeps one token's KL estimate finite.
_SUMS = 4  # The length of `_loss`'s second result.
type Model = Callable[..., Any]
type Passes = Sequence[Sequence[Row]]


@dataclass(frozen=True)
class UpdateStep:
    model: Model
    route: Route
    device: torch.device
    reference: Model | None = None  # It takes the same route.

    def accumulate(
        self,
        passes: Passes,
        batch: Batch,
        backward: Callable[[torch.Tensor], object] = torch.autograd.backward,
    ) -> torch.Tensor:
        """Adds these micro-batches' gradients, and gives sums for `metrics`."""
        sums = torch.zeros(_SUMS, device=self.device)
        for rows in passes:
            loss, part = self._loss(rows, batch)
            backward(loss)
            sums += part
        return sums

    @torch.no_grad()
    def loss(self, passes: Passes, batch: Batch) -> float:
        return sum(self._loss(rows, batch)[0].item() for rows in passes)

    def _loss(self, rows: Sequence[Row], batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        assert self.route.packs or len(rows) == 1
        packed = pack(rows, self.device)

        def joined(columns: Sequence[Any], dtype: torch.dtype = torch.float32) -> torch.Tensor:
            """A value for each token that is predicted."""
            parts = [
                torch.tensor(column[1 : len(path) + 1], dtype=dtype)
                if column
                else torch.zeros(len(path), dtype=dtype)
                for column, path in zip(columns, packed.places, strict=True)
            ]
            return torch.cat(parts).to(self.device)

        weights = joined([row.weights for row in rows])
        current = joined([row.current for row in rows], torch.bool)
        shares = joined([row.shares if batch.kl else None for row in rows])
        needed = (weights != 0) | (shares != 0) | current
        needed[-1] = True  # Padding needs one.
        ids = joined([row.ids for row in rows], torch.long)[needed]
        places = torch.cat(packed.places).to(self.device)[needed]
        # A token of a shared prefix is scored once, however many rows train it.
        pairs, spread = (places << 32 | ids).unique(return_inverse=True)
        scored = packed, pairs >> 32, pairs & 0xFFFFFFFF, batch.temperature

        with torch.no_grad():
            reference = self.reference if batch.kl else None
            starting = self._logprobs(reference, *scored)[spread] if reference else None
        logprobs = self._logprobs(self.model, *scored).index_select(0, spread)
        weights, current = weights[needed], current[needed]
        gap = torch.zeros_like(logprobs)
        if rows[0].logprobs is not None:
            gap = logprobs.detach() - joined([row.logprobs for row in rows])[needed]
        loss = -(weights * gap.exp().clamp(max=MAX_RATIO) * logprobs).sum() / batch.tokens
        kl = torch.zeros_like(loss)
        if starting is not None:
            drift = (starting - logprobs).clamp(max=_MAX_DRIFT)
            kl = (shares[needed] * (drift.exp() - drift - 1)).sum() / batch.tokens
            loss = loss + batch.kl * kl
        return loss, torch.stack([loss, gap[current].abs().sum(), current.sum(), kl]).detach()

    def _logprobs(
        self, model: Model, packed: Packed, at: torch.Tensor, ids: torch.Tensor, temperature: float
    ) -> torch.Tensor:
        inputs = {"input_ids": packed.ids, "logits_to_keep": at, "use_cache": False}
        if not self.route.packs:
            logits = model(**inputs).logits[0]
            return head.logprobs(logits, ids, temperature, logits.shape[-1])
        room = self.route.kept_bytes if torch.is_grad_enabled() else 0
        layout = Layout(packed.stretches, self.route.kernel, room)
        token = head.SCORING.set((ids, temperature))
        try:
            found: torch.Tensor = model(
                **inputs, position_ids=packed.positions, layout=layout
            ).logits
        finally:
            head.SCORING.reset(token)
        return found


def metrics(sums: torch.Tensor, grad_norm: float, batch: Batch) -> dict[str, float | None]:
    loss, gap, measured, kl = sums.tolist()
    found = {"loss": loss, "grad_norm": grad_norm, "gap": gap / measured if measured else None}
    return found | {"kl": kl} if batch.kl else found
