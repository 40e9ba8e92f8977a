"""Runs a recipe: its stages, then its own job, each ending in a summary and a report."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

from msgspec.structs import replace

from autocompact.agent.scaffold import Scaffold
from autocompact.analysis.harness import check_harness
from autocompact.annotation.judge import check_judge
from autocompact.compaction import find_strategy
from autocompact.config import Config, PolicyConfig
from autocompact.environments.sandboxes import Sandboxes
from autocompact.episode import FORMAT_VERSION
from autocompact.errors import Stopped, UserError
from autocompact.jobs.checks import check_installed, check_recipe, require
from autocompact.jobs.overlap import check_unseen, keep_apart
from autocompact.jobs.plan import plan_recipe
from autocompact.jobs.recipe import Job, load_recipe
from autocompact.jobs.sections import gpus_of, mode_of
from autocompact.jobs.tracking import log_to_wandb
from autocompact.records.folder import locked
from autocompact.report.html import Report
from autocompact.rl.schedule import planned_steps
from autocompact.tasks.load import check_excluded, load_tasks, split_for_grpo
from autocompact.tasks.task import Task
from autocompact.utils.files import find, write_json
from autocompact.utils.results import CHECKSUMS, checksums, damage_in
from autocompact.utils.stopping import check_cancelled

log = logging.getLogger(__name__)


def load_checked(
    recipe: str, overrides: Sequence[str], dry_run: bool = False
) -> tuple[Path, list[Job]]:
    """Return a recipe's file and its jobs, after all checks that need no model or server."""
    path = find(recipe, "recipes", ".yaml")
    jobs = load_recipe(path, overrides)
    check_recipe(jobs, dry_run)
    if not dry_run:
        check_installed(jobs)
    return path, jobs


def run_recipe(recipe: str, overrides: Sequence[str]) -> Report:
    """Run or resume the recipe's stages and then its own job, and return that job's report."""
    path, jobs = load_checked(recipe, overrides)
    for line in plan_recipe(jobs):
        log.info(line)
    # Under `ray job submit` this may be the head node's copy, not the one that the user edited.
    source = f"{path.absolute()} (sha256 {hashlib.sha256(path.read_bytes()).hexdigest()[:12]})"
    task_sets = _preflight(jobs)
    with locked(Path(jobs[-1].config.out)):
        for job, tasks in zip(jobs, task_sets, strict=True):
            check_cancelled()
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
    """Load and return each job's tasks, and check all stages before the first one starts."""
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
            Sandboxes(job.config).check(tasks, mode_of(job.config).network)
        if job.config.job == "collect":
            check_judge(job.config)
        if job.config.job == "evaluate" and job.config.evaluation.official:
            check_harness(tasks)
        if job.config.job == "grpo":
            trained, _ = split_for_grpo(tasks, job.config.tasks, job.config.grpo.eval_share)
            planned_steps(job.config.grpo, len(trained))
        for config in job.configs:
            policy = origins.get(Path(config.policy.model), config.policy)
            origins[Path(config.out, "model")] = policy
            if tasks:
                check_unseen(config, policy, tasks)
                Scaffold(replace(config, policy=policy)).check_room(tasks)
                find_strategy(config.context.strategy)(config.context).load()
    return task_sets


def _run(job: Job, tasks: list[Task]) -> None:
    """Check the job's models for damage, join Ray if it is used, and run the job's module."""
    for folder in {Path(config.policy.model).expanduser() for config in job.configs}:
        if checksums(folder) and (name := damage_in(folder, may_be_edited=True)):
            raise UserError(
                f"{folder / name} is damaged: run the job that made it again. If you changed it "
                f"on purpose, delete {folder / CHECKSUMS}"
            )
    if job.config.runtime == "ray":
        from autocompact.cluster.connection import join_cluster
        from autocompact.cluster.nodes import check_shared

        join_cluster(job.config.cluster, gpus_of(job.config))
        check_shared(job.config)
    package = "practice" if job.config.job == "pretrain" else "jobs"
    # A job's libraries are imported only if it runs.
    import_module(f"autocompact.{package}.{job.config.job}").run(job, tasks)


def _report(config: Config) -> Report:
    """Write the run's `summary.json` and `report.html`, and return the report."""
    run = Path(config.out)
    report = Report([run], run / "report.html")
    results, comparison = report.runs[0], report.comparison
    summary = {"format": FORMAT_VERSION, "job": results.job, "arms": results.arms}
    if config.job == "evaluate":
        summary |= {"differences": comparison.differences, "difficulty": comparison.difficulty}
    if results.metrics:
        last = {key: value for key, value in results.metrics[-1].items() if key != "group_rewards"}
        summary |= {"steps": last["step"], "last_step": last}
    write_json(run / "summary.json", summary | results.details)
    report.write()
    if config.job == "evaluate" and config.wandb.project:
        log_to_wandb(config, comparison)
    return report
