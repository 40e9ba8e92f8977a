"""SFT: next-token loss on the replies of the corrected trajectories."""

import math
import random
from collections.abc import Sequence

from tqdm import tqdm

from autocompact.config import SftConfig
from autocompact.rl.batch import Batch, Sample
from autocompact.trainer.checkpoints import Checkpoints
from autocompact.trainer.learner import Learner
from autocompact.trainer.sft_data import Encoded, SftData
from autocompact.utils.stopping import putting_off_stops


def planned_steps(config: SftConfig, data: SftData) -> int:
    """Return the number of updates in all epochs."""
    return config.epochs * math.ceil(len(data.training) / config.batch_size)


def train_sft(
    settings: SftConfig, seed: int, data: SftData, learner: Learner, checkpoints: Checkpoints
) -> None:
    """Train on shuffled batches from the checkpoint's step onwards, and save a last checkpoint.

    A stop takes effect between two updates.
    """
    batches = []
    for epoch in range(settings.epochs):
        order = random.Random(f"{seed}:{epoch}").sample(data.training, len(data.training))
        size = settings.batch_size
        batches += [order[start : start + size] for start in range(0, len(order), size)]
    done = checkpoints.progress.step
    bar = tqdm(batches[done:], "sft", len(batches), initial=done, unit="step")
    with putting_off_stops() as is_stopping:
        for step, examples in enumerate(bar, done + 1):
            if is_stopping():
                break
            metrics = _update(settings, data, learner, examples, step, len(batches))
            checkpoints.record(metrics)
            bar.set_postfix(loss=metrics["loss"], refresh=False)
        checkpoints.save()


def _update(
    settings: SftConfig,
    data: SftData,
    learner: Learner,
    examples: Sequence[Encoded],
    step: int,
    steps: int,
) -> dict[str, float | None]:
    """Take one optimizer step, measure the validation loss if it is due, and return the metrics."""
    batch = as_batch(examples, settings.learning_rate)
    metrics: dict[str, float | None] = {}
    if data.validation and step == 1:
        metrics["validation_loss_before"] = learner.loss(as_batch(data.validation))
    result = learner.update(batch)
    metrics |= {key: result[key] for key in ("loss", "grad_norm")}
    metrics |= {"examples": len(examples), "tokens": batch.tokens}
    if data.validation and (step % settings.validate_every == 0 or step == steps):
        metrics["validation_loss"] = learner.loss(as_batch(data.validation))
    return metrics


def as_batch(examples: Sequence[Encoded], learning_rate: float = 0.0) -> Batch:
    """Return the examples as a batch whose loss is the mean cross-entropy of the trained tokens."""
    samples = [Sample(list(example.ids), list(example.mask)) for example in examples]
    return Batch(samples, sum(sum(example.mask) for example in examples), learning_rate)
