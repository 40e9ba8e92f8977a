"""The learner, which holds the trained weights and takes one optimizer step on each batch.

`LocalLearner` runs in this process, and `cluster/learner.py` runs on Ray. Both compute the gradient
with `trainer/update.py`, and each can read the other's checkpoints.
"""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch

from autocompact.config import LearnerConfig
from autocompact.errors import UserError
from autocompact.models.weights import load_model
from autocompact.rl.batch import Batch
from autocompact.trainer.lora import add_adapters, merged_weights
from autocompact.trainer.route import Route, speed_up
from autocompact.trainer.shards import load_state, save_state
from autocompact.trainer.update import Passes, UpdateStep, metrics

log = logging.getLogger(__name__)

NOT_FINITE = "the gradient is not finite, so training stops at its last checkpoint"


@dataclass(frozen=True)
class LearnerSetup:
    """All that a learner needs to start, on either runtime."""

    model: str
    config: LearnerConfig
    seed: int = 0
    threads: int | None = None
    has_reference: bool = False  # It also holds the starting model, for the KL penalty.


class Learner(Protocol):
    """Holds the weights and the optimizer, for SFT and GRPO alike."""

    def update(self, batch: Batch) -> dict[str, float | None]:
        """Take exactly one optimizer step on the batch, and return its metrics."""

    def loss(self, batch: Batch) -> float:
        """Return the batch's loss, without changing the weights."""

    def save(self, folder: Path) -> None:
        """Write the weights and the optimizer's state."""

    def restore(self, folder: Path) -> None:
        """Load the weights and the optimizer's state that `save` wrote."""

    def export(self, folder: Path) -> None:
        """Write the weights as transformers loads them."""


def prepare_for_training(model: Any, config: LearnerConfig, seed: int) -> torch.optim.Optimizer:
    """Add any LoRA adapters, turn dropout off, set checkpointing, and return the optimizer."""
    add_adapters(model, config, seed)
    model.train()
    # The sampler has no dropout, and both must see one distribution.
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        if isinstance(getattr(module, "attention_dropout", None), float):
            module.attention_dropout = 0.0
    if config.gradient_checkpointing:
        model.activation_checkpointing_enable()
    return torch.optim.AdamW(trainable(model).values(), lr=0.0, weight_decay=0.0)


def choose_route(model: Any, reference: Any, config: LearnerConfig, device: torch.device) -> Route:
    """Switch on the fast paths for the model and its reference, and return the model's route."""
    switches = config.packing, config.gpu_kernels, config.compile, config.kept_gb
    if reference:
        speed_up(reference, device, *switches)
    return speed_up(model, device, *switches)


def trainable(model: Any) -> dict[str, torch.Tensor]:
    """Return the weights that have a gradient, by name."""
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def set_learning_rate(optimizer: Any, rate: float) -> None:
    """Set the learning rate of every parameter group."""
    for group in optimizer.param_groups:
        group["lr"] = rate


def set_step(optimizer: torch.optim.Optimizer, step: int) -> None:
    """Set Adam's step count, on which its bias correction depends."""
    for state in optimizer.state.values():
        state["step"] = torch.tensor(float(step))


class LocalLearner:
    """A learner that runs in this process, on one device."""

    def __init__(
        self, model: Any, config: LearnerConfig, seed: int = 0, reference: Any = None
    ) -> None:
        self.model, self._config = model, config
        self._optimizer = prepare_for_training(model, config, seed)
        route = choose_route(model, reference, config, model.device)
        log.info("update: %s", route.description)
        self._step = UpdateStep(model, route, model.device, reference and reference.eval())

    @classmethod
    def load(cls, setup: LearnerSetup) -> LocalLearner:
        """Load the model that the set-up names, and return its learner."""
        load = partial(load_model, setup.model, "learner", setup.threads)
        reference = load() if setup.has_reference else None
        return cls(load(), setup.config, setup.seed, reference)

    def update(self, batch: Batch) -> dict[str, float | None]:
        """Accumulate the gradient over the micro-batches, clip it, and take one AdamW step."""
        self._optimizer.zero_grad()
        sums = self._step.accumulate(self._passes(batch), batch)
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self._config.max_grad_norm)
        if not norm.isfinite():
            raise UserError(NOT_FINITE)
        set_learning_rate(self._optimizer, batch.learning_rate)
        self._optimizer.step()
        return metrics(sums, float(norm), batch)

    def loss(self, batch: Batch) -> float:
        """Return the sum of the micro-batches' losses, with no backward pass."""
        return self._step.loss(self._passes(batch), batch)

    def _passes(self, batch: Batch) -> Passes:
        """Split the batch into micro-batches, one for each forward pass."""
        return self._step.route.share_out(batch, self._config.micro_batch_tokens)[0]

    def save(self, folder: Path) -> None:
        """Write the trained weights and Adam's moments as a single shard."""

        def stored(weight: torch.Tensor, kind: str) -> Any:
            state = {"weights": weight, **self._optimizer.state[weight]}
            return state.get(kind, torch.zeros_like(weight))  # A weight may never have been used.

        save_state(folder, trainable(self.model), self._optimizer, stored)

    def restore(self, folder: Path) -> None:
        """Load the trained weights and Adam's moments, however many ranks wrote them."""

        def put(weight: torch.Tensor, kind: str, values: torch.Tensor) -> None:
            if kind == "weights":
                weight.data.copy_(values.view_as(weight))
            else:
                self._optimizer.state[weight][kind] = values.view_as(weight).to(weight.device)

        set_step(self._optimizer, load_state(folder, trainable(self.model), put))

    def export(self, folder: Path) -> None:
        """Save the model for transformers, with any adapters merged in."""
        self.model.save_pretrained(folder, state_dict=dict(merged_weights(self.model)))
