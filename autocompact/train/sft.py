"""SFT: next-token loss on the replies of the corrected trajectories."""

import math
import random
from collections.abc import Sequence

from tqdm import tqdm

from autocompact.config import Config, SftConfig
from autocompact.data.encode import Encoded
from autocompact.stopping import putting_off_stops
from autocompact.train.batch import Batch, Row
from autocompact.train.checkpoints import Checkpoints
from autocompact.train.learner import Learner
from autocompact.train.sft_data import SftData


def planned_steps(config: SftConfig, data: SftData) -> int:
    return config.epochs * math.ceil(len(data.training) / config.batch_size)


def train_sft(config: Config, data: SftData, learner: Learner, checkpoints: Checkpoints) -> None:
    settings, batches = config.sft, []
    for epoch in range(settings.epochs):
        order = random.Random(f"{config.seed}:{epoch}").sample(data.training, len(data.training))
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
    rows = [Row(list(example.ids), list(example.mask)) for example in examples]
    return Batch(rows, sum(sum(example.mask) for example in examples), learning_rate)
