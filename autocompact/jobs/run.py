"""Runs a recipe: its stages, then its own job, each ending in a summary and a report."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from autocompact.episode import FORMAT_VERSION
from autocompact.errors import UserError
from autocompact.files import write_json
from autocompact.jobs.episodes import run_episodes
from autocompact.recipe import Job
from autocompact.report.html import with_stages, write_report
from autocompact.report.results import Results
from autocompact.runner.folder import locked
from autocompact.sandbox.bubblewrap import check_bubblewrap
from autocompact.tasks.load import NEEDS_DOCKER, load_tasks
from autocompact.tasks.task import SourceRelease, Task

log = logging.getLogger(__name__)


def run_recipe(jobs: Sequence[Job], source: str) -> Results:
    task_sets = [_tasks(job) for job in jobs]
    with locked(Path(jobs[-1].config.out)):
        for job, tasks in zip(jobs, task_sets, strict=True):
            run = Path(job.config.out)
            log.info("%s in %s, from %s", job.config.job, run, source)
            with nullcontext() if job is jobs[-1] else locked(run):
                _run(job, tasks)
                results = _report(run)
    return results


def _tasks(job: Job) -> list[Task]:
    if job.config.job in ("sft", "pretrain"):
        return []
    tasks = load_tasks(job.config.tasks)
    if job.config.sandbox.backend == "docker":
        raise UserError(f"set sandbox.backend=bubblewrap: otherwise tasks {NEEDS_DOCKER}")
    check_bubblewrap(overlay=any(isinstance(task.repository, SourceRelease) for task in tasks))
    return tasks


def _run(job: Job, tasks: list[Task]) -> None:
    if job.config.job in ("collect", "evaluate"):
        run_episodes(job, tasks)
        return

    from autocompact.jobs import training

    if job.config.job == "grpo":
        training.run_grpo(job.config, tasks)
    elif job.config.job == "sft":
        training.run_sft(job.config)
    else:
        training.run_pretrain(job.config)


def _report(run: Path) -> Results:
    results, *stages = with_stages(run)
    summary = {"format": FORMAT_VERSION, "job": results.job, "arms": results.arms}
    if results.metrics:
        summary |= {"steps": len(results.metrics), "last_step": results.metrics[-1]}
    write_json(run / "summary.json", summary)
    write_report([results, *stages], run / "report.html")
    return results
