"""The forward and backward passes of one update, for SFT and GRPO on both runtimes.

For each micro-batch, `UpdateStep._loss` packs the samples and computes the log-probability of each
token in the loss mask. It gives these to the loss in `rl/loss.py`, with the sampler's
log-probabilities and the advantages. The learner then clips the gradient and takes the step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from autocompact.rl.batch import Batch, Sample
from autocompact.rl.loss import Tokens, mean_kl, mean_loss
from autocompact.trainer import head
from autocompact.trainer.attention import Layout
from autocompact.trainer.packing import Packed, pack
from autocompact.trainer.route import Route

_SUMS = 4  # The length of `_loss`'s second result.
type Model = Callable[..., Any]
type Passes = Sequence[Sequence[Sample]]  # The micro-batches, one for each forward pass.


@dataclass(frozen=True)
class UpdateStep:
    """Computes a batch's loss and gradient on one rank, a micro-batch at a time."""

    model: Model
    route: Route
    device: torch.device
    reference: Model | None = None  # The KL penalty's model. It takes the same route.

    def accumulate(
        self,
        passes: Passes,
        batch: Batch,
        backward: Callable[[torch.Tensor], object] = torch.autograd.backward,
    ) -> torch.Tensor:
        """Add these micro-batches' gradients to the model's, and return the sums for `metrics`."""
        sums = torch.zeros(_SUMS, device=self.device)
        for samples in passes:
            loss, part = self._loss(samples, batch)
            backward(loss)
            sums += part
        return sums

    @torch.no_grad()
    def loss(self, passes: Passes, batch: Batch) -> float:
        """Return these micro-batches' part of the batch's loss, with no gradient."""
        return sum(self._loss(samples, batch)[0].item() for samples in passes)

    def _loss(self, samples: Sequence[Sample], batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Return one micro-batch's part of the loss, and its sums for `metrics`."""
        assert self.route.packs or len(samples) == 1
        packed = pack(samples, self.device)
        lengths = torch.tensor([len(places) for places in packed.places])

        def per_token(columns: Sequence[Any], dtype: torch.dtype = torch.float32) -> torch.Tensor:
            """Join the samples' lists into a value for each token that is predicted."""
            parts = [  # Place i predicts token i + 1, so each list is shifted by one.
                torch.tensor(column[1 : length + 1] if column else [0] * length, dtype=dtype)
                for column, length in zip(columns, lengths.tolist(), strict=True)
            ]
            return torch.cat(parts).to(self.device)

        def per_sample(values: Sequence[float]) -> torch.Tensor:
            """Repeat each sample's value for each of its tokens that is predicted."""
            return torch.tensor(values).float().repeat_interleave(lengths).to(self.device)

        loss_mask = per_token([s.loss_mask for s in samples])
        weights = loss_mask * per_sample([s.weight for s in samples])
        # On-policy tokens are scored even if they are not trained, to measure the gap.
        on_policy = per_token([s.on_policy for s in samples], torch.bool)
        needed = (weights != 0) | on_policy
        needed[-1] = True  # Padding needs one token, for its backward pass.
        ids = per_token([s.ids for s in samples], torch.long)[needed]
        places = torch.cat(packed.places).to(self.device)[needed]
        # A token of a shared prefix is scored once, however many samples train it.
        places, ids, to_tokens = _distinct(places, ids)
        inputs = packed, places, ids, batch.temperature
        with torch.no_grad():
            model = self.reference if batch.kl else None
            reference = self._logprobs(model, *inputs)[to_tokens] if model else None
        logprobs = self._logprobs(self.model, *inputs).index_select(0, to_tokens)
        sampled = logprobs.detach()  # SFT has no sampler, so its importance ratio is 1.
        if samples[0].logprobs is not None:
            sampled = per_token([s.logprobs for s in samples])[needed]

        weights, on_policy = weights[needed], on_policy[needed]
        trained = weights != 0
        advantages = per_sample([s.advantage for s in samples])[needed]
        tokens = Tokens(logprobs[trained], sampled[trained], advantages[trained])
        loss = mean_loss(batch.loss, tokens, weights[trained], batch.tokens)
        kl = torch.zeros_like(loss)
        if reference is not None:
            kl = mean_kl(logprobs, reference, weights, batch.tokens)
            loss = loss + batch.kl * kl
        gap = (logprobs - sampled)[on_policy].abs().sum()
        return loss, torch.stack([loss, gap, on_policy.sum(), kl]).detach()

    def _logprobs(
        self, model: Model, packed: Packed, at: torch.Tensor, ids: torch.Tensor, temperature: float
    ) -> torch.Tensor:
        """Return the log-probability that each id follows its place (`at`) in the sequence."""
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


def _distinct(places: torch.Tensor, ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return each distinct pair's place and id, and the index that maps them back to all pairs."""
    pairs, index = (places << 32 | ids).unique(return_inverse=True)  # One integer holds each pair.
    return pairs >> 32, pairs & 0xFFFFFFFF, index


def metrics(sums: torch.Tensor, grad_norm: float, batch: Batch) -> dict[str, float | None]:
    """Return an update's loss, gradient norm, gap and KL, given the sums over all ranks.

    The gap is the mean absolute log-ratio of the learner to the sampler, on on-policy tokens.
    """
    loss, gap, measured, kl = sums.tolist()
    found = {"loss": loss, "grad_norm": grad_norm, "gap": gap / measured if measured else None}
    return found | {"kl": kl} if batch.kl else found
