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
from autocompact.utils.files import (
    append_line,
    read_json,
    whole_lines,
    write_atomically,
    write_json,
)
from autocompact.utils.results import CHECKSUMS, atomic_folder, damage_in, set_aside

log = logging.getLogger(__name__)

LENGTH = ".steps"  # This file in `model/` holds the planned length of the run that made it.
# Each checkpoint gets a copy of these, so that it can be moved without its run.
_ABOUT_THE_RUN = ("manifest.json", "lineage.json")
_OWN_FILE = re.compile(
    rf"\w+\.\d+\.safetensors|(learner|progress|manifest|lineage)\.json|{CHECKSUMS}|\..*"
)


class Progress(msgspec.Struct):
    """The training loop's state, which each checkpoint stores in `progress.json`."""

    format: int = FORMAT_VERSION
    metrics: list[Metrics] = []  # One for each update.
    schedule: Schedule = msgspec.field(default_factory=Schedule, name="ledger")
    start: Metrics | None = None  # The held-out score before the first update.

    @property
    def step(self) -> int:
        """The number of updates so far, which is also the version of the weights."""
        return len(self.metrics)


class Checkpoints:
    """Records each update's metrics, saves checkpoints when they are due, and prunes old ones."""

    def __init__(
        self,
        run: Path,
        learner: Learner,
        config: LearnerConfig,
        track: Callable[[Metrics], None] = lambda _: None,
        start: Path | None = None,
    ) -> None:
        """Restore the learner and the progress from the checkpoint `start`, if there is one."""
        self._run, self._learner, self._config, self.track = run, learner, config, track
        self._lock = threading.RLock()  # A stop may come while a thread is saving.
        self.progress = read_progress(start) if start else Progress()
        if start:
            learner.restore(start)
        self._saved_step = self.progress.step
        self._write_metrics()

    def record_start(self, metrics: Metrics) -> None:
        """Record the held-out score before the first update, as step 0."""
        self.progress.start = {"step": 0, **metrics}
        append_line(self._run / "metrics.jsonl", self.progress.start)
        self.track(self.progress.start)

    def record(self, metrics: Metrics) -> None:
        """Record one update's metrics, and save a checkpoint if one is due."""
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
        """Save the learner and the progress atomically, unless this step is already saved."""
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
        """Delete old checkpoints. One that holds a user's files is set aside instead."""
        for folder in saved_checkpoints(self._run)[: -self._config.keep_checkpoints]:
            if all(_OWN_FILE.fullmatch(path.name) for path in folder.iterdir()):
                # Rename it first, so that a half-deleted folder is never taken for a checkpoint.
                folder.rename(folder.with_name(f".{folder.name}.pruned"))
            else:
                log.warning(
                    "%s has other files, so it is kept as %s", folder, set_aside(folder, "kept")
                )
        for folder in (self._run / "checkpoints").glob(".[0-9]*.p*"):
            shutil.rmtree(folder)


def read_progress(checkpoint: Path) -> Progress:
    """Return the progress that a checkpoint stores."""
    progress = read_json(checkpoint / "progress.json", Progress)
    if progress.format != FORMAT_VERSION:
        raise UserError(f"{checkpoint} has a newer format: upgrade autocompact to read it")
    return progress


def saved_checkpoints(run: Path) -> list[Path]:
    """Return the run's checkpoints, oldest first.

    A copy under another name, such as `000010-best`, is the user's and is left out.
    """
    return sorted(path for path in (run / "checkpoints").glob("*") if path.name.isdecimal())


def exported_steps(run: Path) -> int:
    """Return the number of updates that the run's finished model was planned for, or 0."""
    return int(found[0]) if (found := re.match(r"\d+", _length(run))) else 0


def is_exported(run: Path, length: object) -> bool:
    """Return whether the run has an undamaged model that was trained to that length."""
    if _length(run) != str(length):
        return False
    for folder in filter(Path.exists, (run / "model", run / "adapter")):
        if name := damage_in(folder, may_be_edited=True):
            log.warning("%s is damaged, so it is made again", folder / name)
            return False
    return True


def sound_checkpoint(run: Path) -> Path | None:
    """Return the newest undamaged checkpoint, or None if the run starts from the beginning.

    Newer checkpoints that are damaged are set aside.
    """
    damaged: dict[Path, str] = {}
    for folder in reversed(saved_checkpoints(run)):
        missing = None if (folder / "progress.json").exists() else "progress.json"
        if name := missing or damage_in(folder):
            damaged[folder] = name
            continue
        for each, name in damaged.items():
            kept = set_aside(each, "damaged")
            log.warning("%s is damaged, so the job goes on from %s", kept / name, folder)
        _keep_metrics(run, int(folder.name))
        return folder
    if damaged:
        files = ", ".join(str(folder / name) for folder, name in damaged.items())
        raise UserError(
            f"every checkpoint is damaged ({files}): restore one, or choose a new `out`"
        )
    if (run / "model").exists():
        raise UserError(
            f"{run} has a trained model but no checkpoint to go on from: restore checkpoints/, or "
            f"choose a new `out` with policy.model={run / 'model'}"
        )
    return None


def _keep_metrics(run: Path, step: int) -> None:
    """Set the metrics aside if resuming from `step` would cut off a finished model's updates."""
    if exported_steps(run) > step and len(whole_lines(run / "metrics.jsonl")) > step:
        set_aside(run / "metrics.jsonl", f"step-{exported_steps(run)}")


def _length(run: Path) -> str:
    mark = run / "model" / LENGTH
    return mark.read_text(errors="replace") if mark.exists() else ""
