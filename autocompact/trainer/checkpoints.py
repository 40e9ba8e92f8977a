"""A training job's progress: its metrics, its checkpoints, and the model that it leaves."""

import logging
import re
import shutil
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec

from autocompact.config import LearnerConfig
from autocompact.episode import FORMAT_VERSION
from autocompact.errors import UserError
from autocompact.rl.metrics import Metrics
from autocompact.rl.schedule import Schedule
from autocompact.trainer.learner import Learner
from autocompact.trainer.resuming import saved_checkpoints
from autocompact.utils.files import append_line, read_json, write_atomically, write_json
from autocompact.utils.results import CHECKSUMS, atomic_folder, set_aside

log = logging.getLogger(__name__)

_ABOUT_THE_RUN = ("manifest.json", "lineage.json")  # With these, a checkpoint can be moved alone.
_OWN_FILE = re.compile(
    rf"\w+\.\d+\.safetensors|(learner|progress|manifest|lineage)\.json|{CHECKSUMS}|\..*"
)


class Progress(msgspec.Struct):
    format: int = FORMAT_VERSION
    metrics: list[Metrics] = []  # One for each update.
    schedule: Schedule = msgspec.field(default_factory=Schedule, name="ledger")
    start: Metrics | None = None  # The held-out score before the first update.

    @property
    def step(self) -> int:
        return len(self.metrics)


class Checkpoints:
    def __init__(
        self,
        run: Path,
        learner: Learner,
        config: LearnerConfig,
        track: Callable[[Metrics], None] = lambda _: None,
        start: Path | None = None,
    ) -> None:
        """`start` is the checkpoint to go on from."""
        self._run, self._learner, self._config, self.track = run, learner, config, track
        self._lock = threading.RLock()  # A stop may come while a thread is saving.
        self.progress = read_progress(start) if start else Progress()
        if start:
            learner.restore(start)
        self._saved_step = self.progress.step
        self._write_metrics()

    def record_start(self, metrics: Metrics) -> None:
        self.progress.start = {"step": 0, **metrics}
        append_line(self._run / "metrics.jsonl", self.progress.start)
        self.track(self.progress.start)

    def record(self, metrics: Metrics) -> None:
        """Counts one update, and saves if that is due."""
        with self._lock:
            self.progress.metrics.append({"step": self.progress.step + 1, **metrics})
            append_line(self._run / "metrics.jsonl", self.progress.metrics[-1])
            self.track(self.progress.metrics[-1])
            if self.progress.step % self._config.checkpoint_every == 0:
                self.save()

    def amend(self, metrics: Metrics) -> None:
        """Add to the latest update's metrics."""
        self.progress.metrics[-1] |= metrics
        self._write_metrics()
        self.track({"step": self.progress.step, **metrics})

    def save(self) -> None:
        with self._lock:
            if self.progress.step == self._saved_step:
                return
            with atomic_folder(self._run / "checkpoints" / f"{self.progress.step:06d}") as folder:
                self._learner.save(folder)
                write_json(folder / "progress.json", self.progress)
                for name in _ABOUT_THE_RUN:
                    if (self._run / name).exists():
                        shutil.copy(self._run / name, folder)
            self._saved_step = self.progress.step
            self._prune()

    def _write_metrics(self) -> None:
        start = [self.progress.start] if self.progress.start else []
        lines = msgspec.json.Encoder().encode_lines([*start, *self.progress.metrics])
        write_atomically(self._run / "metrics.jsonl", lines)

    def _prune(self) -> None:
        for folder in saved_checkpoints(self._run)[: -self._config.keep_checkpoints]:
            if all(_OWN_FILE.fullmatch(path.name) for path in folder.iterdir()):
                folder.rename(folder.with_name(f".{folder.name}.pruned"))  # Half of one is none.
            else:
                log.warning(
                    "%s has other files, so it is kept as %s", folder, set_aside(folder, "kept")
                )
        for folder in (self._run / "checkpoints").glob(".[0-9]*.p*"):
            shutil.rmtree(folder)


def read_progress(checkpoint: Path) -> Progress:
    progress = read_json(checkpoint / "progress.json", Progress)
    if progress.format != FORMAT_VERSION:
        raise UserError(f"{checkpoint} has a newer format: upgrade autocompact to read it")
    return progress
