"""Runs a recipe: its stages, then its own job, each ending in a summary and a report."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from msgspec.structs import replace

from autocompact.collect.judge import check_judge
from autocompact.compaction import find_strategy
from autocompact.config import Config, PolicyConfig
from autocompact.environments.sandboxes import Sandboxes
from autocompact.episode import FORMAT_VERSION
from autocompact.errors import Stopped, UserError
from autocompact.evaluate.harness import check_harness
from autocompact.files import write_json
from autocompact.jobs.checks import require
from autocompact.jobs.episodes import run_episodes
from autocompact.jobs.optimize import run_optimize
from autocompact.jobs.overlap import check_unseen, keep_apart
from autocompact.jobs.timing import measure_timing
from autocompact.keeping import CHECKSUMS, checksums, damage_in
from autocompact.recipe import Job
from autocompact.report.exports import log_to_wandb
from autocompact.report.html import Report
from autocompact.runner.folder import locked
from autocompact.runner.preflight import check_room
from autocompact.tasks.load import check_excluded, load_tasks, split_for_grpo
from autocompact.tasks.task import Task
from autocompact.train.ledger import planned_steps

log = logging.getLogger(__name__)


def run_recipe(jobs: Sequence[Job], source: str) -> Report:
    task_sets = _preflight(jobs)
    with locked(Path(jobs[-1].config.out)):
        for job, tasks in zip(jobs, task_sets, strict=True):
            run = Path(job.config.out)
            log.info("%s in %s, from %s", job.config.job, run, source)
            with nullcontext() if job is jobs[-1] else locked(run):
                try:
                    _run(job, tasks)
                except Stopped:
                    _report(job.config)
                    raise
                report = _report(job.config)
    return report


def _preflight(jobs: Sequence[Job]) -> list[list[Task]]:
    """Each job's tasks. A fault in the last stage shows before the first one starts."""
    origins: dict[Path, PolicyConfig] = {}  # A model yet to be trained has its origin's format.
    task_sets = [
        [] if job.config.job in ("sft", "pretrain") else load_tasks(job.config.tasks)
        for job in jobs
    ]
    check_excluded([job.config.tasks for job, tasks in zip(jobs, task_sets, strict=True) if tasks])
    keep_apart([(job.config, tasks) for job, tasks in zip(jobs, task_sets, strict=True)])
    for job, tasks in zip(jobs, task_sets, strict=True):
        if any(task.answers and task.answers.maths for task in tasks):
            require({"math_verify": "maths"})
        if tasks and job.config.runtime == "local":  # On Ray, each node checks its own.
            Sandboxes(job.config).check(tasks)
        if job.config.job == "collect":
            check_judge(job.config)
        if job.config.job == "evaluate" and job.config.evaluation.official:
            check_harness(tasks)
        if job.config.job == "grpo":
            planned_steps(job.config.grpo, len(split_for_grpo(tasks, job.config)[0]))
        for config in job.configs:
            policy = origins.get(Path(config.policy.model), config.policy)
            origins[Path(config.out, "model")] = policy
            if tasks:
                check_unseen(config, policy, tasks)
                check_room(replace(config, policy=policy), tasks)
                find_strategy(config.context.strategy)(config.context).load()
    return task_sets


def _run(job: Job, tasks: list[Task]) -> None:
    for folder in {Path(config.policy.model).expanduser() for config in job.configs}:
        if checksums(folder) and (name := damage_in(folder, may_be_edited=True)):
            raise UserError(
                f"{folder / name} is damaged: run the job that made it again. If you changed it "
                f"on purpose, delete {folder / CHECKSUMS}"
            )
    if job.config.runtime == "ray":
        from autocompact.runner.nodes import check_shared

        check_shared(job.config)
    if job.config.job in ("collect", "evaluate"):
        tasks = run_episodes(job, tasks)
        if job.config.job == "evaluate" and job.config.timing.after_steps:
            measure_timing(job.config, tasks)
        return
    if job.config.job == "optimize":
        run_optimize(job.config, tasks)
        return

    from autocompact.jobs import training

    if job.config.job == "grpo":
        training.run_grpo(job.config, tasks)
    elif job.config.job == "sft":
        training.run_sft(job.config)
    else:
        training.run_pretrain(job.config)


def _report(config: Config) -> Report:
    run = Path(config.out)
    report = Report([run], run / "report.html")
    results, comparison = report.runs[0], report.comparison
    summary = {"format": FORMAT_VERSION, "job": results.job, "arms": results.arms}
    if config.job == "evaluate":
        summary |= {"differences": comparison.differences, "difficulty": comparison.difficulty}
    if results.metrics:
        summary |= {"steps": results.metrics[-1]["step"], "last_step": results.metrics[-1]}
    write_json(run / "summary.json", summary | results.details)
    report.write()
    if config.job == "evaluate" and config.wandb.project:
        log_to_wandb(config, comparison)
    return report
