"""A training job's progress: its metrics, its checkpoints, and the model that it leaves."""

import shutil
from pathlib import Path
from typing import Any

import msgspec

from autocompact.config import Config, LearnerConfig
from autocompact.episode import FORMAT_VERSION
from autocompact.errors import UserError
from autocompact.files import append_line, atomic_folder, read_json, write_atomically, write_json
from autocompact.lineage import write_lineage
from autocompact.tracking import Tracker
from autocompact.train.learner import Learner
from autocompact.train.ledger import Ledger
from autocompact.train.lora import export_adapter

type Metrics = dict[str, Any]


class Progress(msgspec.Struct):
    format: int = FORMAT_VERSION
    metrics: list[Metrics] = []  # One for each update.
    ledger: Ledger = msgspec.field(default_factory=Ledger)
    start: Metrics | None = None  # The held-out score before the first update.

    @property
    def step(self) -> int:
        return len(self.metrics)


def saved_checkpoints(run: Path) -> list[Path]:
    return sorted((run / "checkpoints").glob("[0-9]*"))


class Checkpoints:
    def __init__(
        self, run: Path, learner: Learner, config: LearnerConfig, track: Tracker = lambda _: None
    ) -> None:
        self._run, self._learner, self._config, self.track = run, learner, config, track
        self.progress = Progress()
        if saved := saved_checkpoints(run):
            self.progress = read_json(saved[-1] / "progress.json", Progress)
            if self.progress.format != FORMAT_VERSION:
                raise UserError(f"{saved[-1]} has a newer format: upgrade autocompact to read it")
            learner.restore(saved[-1])
        self._saved_step = self.progress.step
        start = [self.progress.start] if self.progress.start else []
        lines = msgspec.json.Encoder().encode_lines([*start, *self.progress.metrics])
        write_atomically(run / "metrics.jsonl", lines)

    def record_start(self, metrics: Metrics) -> None:
        self.progress.start = {"step": 0, **metrics}
        append_line(self._run / "metrics.jsonl", self.progress.start)
        self.track(self.progress.start)

    def record(self, metrics: Metrics) -> None:
        """Counts one update, and saves if that is due."""
        self.progress.metrics.append({"step": self.progress.step + 1, **metrics})
        append_line(self._run / "metrics.jsonl", self.progress.metrics[-1])
        self.track(self.progress.metrics[-1])
        if self.progress.step % self._config.checkpoint_every == 0:
            self.save()

    def save(self) -> None:
        if self.progress.step == self._saved_step:
            return
        with atomic_folder(self._run / "checkpoints" / f"{self.progress.step:06d}") as folder:
            self._learner.save(folder)
            write_json(folder / "progress.json", self.progress)
        self._saved_step = self.progress.step
        for folder in saved_checkpoints(self._run)[: -self._config.keep_checkpoints]:
            folder.rename(folder.with_name(f".{folder.name}.pruned"))  # Half of one is none.
        for folder in (self._run / "checkpoints").glob(".[0-9]*"):
            shutil.rmtree(folder)


def export_model(config: Config, learner: Learner, tokenizer: Any, length: object) -> None:
    """The tokenizer goes along with the chat template that the model was trained with."""
    run = Path(config.out)
    if config.learner.lora_rank and (saved := saved_checkpoints(run)):
        export_adapter(saved[-1], config, run / "adapter")
    with atomic_folder(run / "model") as folder:
        learner.export(folder)
        tokenizer.save_pretrained(folder)
        write_lineage(run, folder)
        (folder / ".steps").write_text(str(length))


def is_exported(run: Path, length: object) -> bool:
    mark = run / "model" / ".steps"
    return mark.exists() and mark.read_text() == str(length)
