"""Grades a run's predictions again with the unmodified SWE-bench harness, as a check on ours."""

import json
import logging
import math
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from autocompact.config import RolloutConfig
from autocompact.episode import FORMAT_VERSION
from autocompact.errors import Stopped, UserError
from autocompact.tasks.load import original_rows
from autocompact.tasks.task import Task
from autocompact.utils.files import read_json, write_atomically, write_json
from autocompact.utils.hashing import digest

log = logging.getLogger(__name__)


class Rescored(Struct):
    """The harness's report on one file of predictions, under the harness's own keys."""

    resolved_ids: list[str]
    error_ids: list[str]
    format: int = FORMAT_VERSION


def check_harness(tasks: Sequence[Task]) -> None:
    """Raise `UserError` unless the harness can grade these tasks on this machine."""
    if unknown := [task.id for task in tasks if not task.eval_script]:
        raise UserError(
            f"evaluation.official: the harness needs `image` and `eval_script` in each row, as in "
            f"SWE-bench/SWE-bench_Verified, and {unknown[0]} has none"
        )

    import docker

    try:
        docker.from_env().ping()
    except (docker.errors.DockerException, OSError) as error:
        raise UserError(f"evaluation.official needs Docker on this machine: {error}") from error


def rescore(config: RolloutConfig, tasks: Sequence[Task]) -> None:
    """Run the harness on each predictions file that has no report yet, or a report with errors."""
    run = Path(config.out)
    (folder := run / "official").mkdir(exist_ok=True)
    rows = json.dumps(original_rows(config.tasks, tasks), default=str)
    write_atomically(folder / "tasks.json", rows.encode())
    workers = min(config.concurrency, math.ceil(len(os.sched_getaffinity(0)) * 0.75))
    for predictions in sorted((run / "preds").glob("[!.]*.[0-9]*.jsonl")):
        name, output = _run_id(predictions), folder / f"{predictions.stem}.log"
        if (done := _read(run, predictions)) and not done.error_ids:
            continue
        log.info("the official harness is grading %s; its log is %s", predictions.name, output)
        command = [sys.executable, "-m", "swebench.harness.run_evaluation", "--run_id", name]
        command += ["--dataset_name", "tasks.json", "--predictions_path", str(predictions)]
        command += ["--max_workers", str(workers), "--timeout", f"{config.limits.test_seconds:.0f}"]
        with output.open("ab") as file:
            ended = subprocess.run(command, cwd=folder, stdout=file, stderr=file)
        report = folder / f"{predictions.stem.rpartition('.')[0]}.{name}.json"
        if ended.returncode or not report.exists():
            raise Stopped(f"the official harness failed: see {output}")
        write_json(folder / f"{name}.json", read_json(report, Rescored))


def read_rescored(run: Path, arm: str, repeats: int) -> list[Rescored] | None:
    """Return the harness's report on each of an arm's repeats, or None if any is missing."""
    found = [_read(run, run / "preds" / f"{arm}.{repeat}.jsonl") for repeat in range(repeats)]
    return list(filter(None, found)) if all(found) else None


def _read(run: Path, predictions: Path) -> Rescored | None:
    if not ((run / "official").exists() and predictions.exists()):
        return None
    path = run / "official" / f"{_run_id(predictions)}.json"
    return read_json(path, Rescored) if path.exists() else None


def _run_id(predictions: Path) -> str:
    """Return the harness's run id for a predictions file.

    The harness skips what it has graded under a run id, so the id is a hash of the patches.
    """
    return digest(predictions.name, predictions.read_bytes())[:16]
