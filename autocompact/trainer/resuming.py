"""Where a training job goes on from, and whether it has anything left to do."""

import logging
import re
from pathlib import Path

from autocompact.errors import UserError
from autocompact.utils.files import whole_lines
from autocompact.utils.results import damage_in, set_aside

log = logging.getLogger(__name__)

LENGTH = ".steps"  # In `model/`: how long the run was that made it.


def saved_checkpoints(run: Path) -> list[Path]:
    """A copy under another name, such as `000010-best`, is the user's and is left alone."""
    return sorted(path for path in (run / "checkpoints").glob("*") if path.name.isdecimal())


def exported_steps(run: Path) -> int:
    """Return the number of updates that the run's finished model was planned for, or 0."""
    return int(found[0]) if (found := re.match(r"\d+", _length(run))) else 0


def is_exported(run: Path, length: object) -> bool:
    """Return whether the run has a sound model of that length."""
    if _length(run) != str(length):
        return False
    for folder in filter(Path.exists, (run / "model", run / "adapter")):
        if name := damage_in(folder, may_be_edited=True):
            log.warning("%s is damaged, so it is made again", folder / name)
            return False
    return True


def sound_checkpoint(run: Path) -> Path | None:
    """Return the newest checkpoint that is not damaged, or None if the run has to begin."""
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
    """Going back behind a finished model would cut its last updates from the metrics."""
    if exported_steps(run) > step and len(whole_lines(run / "metrics.jsonl")) > step:
        set_aside(run / "metrics.jsonl", f"step-{exported_steps(run)}")


def _length(run: Path) -> str:
    mark = run / "model" / LENGTH
    return mark.read_text(errors="replace") if mark.exists() else ""
