"""`job=evaluate`: every arm tries every task, and the patches are graded at each budget."""

import logging
from collections.abc import Sequence
from pathlib import Path

from autocompact.analysis.budgets import record_budgets
from autocompact.analysis.harness import rescore
from autocompact.analysis.predictions import write_predictions
from autocompact.analysis.task_list import write_task_list
from autocompact.annotation.compressor_pairs import write_pairs
from autocompact.jobs.episodes import Attempts, attempts_of, begin
from autocompact.jobs.recipe import Job, trunk_settings
from autocompact.jobs.regrade import grade_the_rest
from autocompact.jobs.timing import TRUNK, measure_timing
from autocompact.records.folder import read_episodes
from autocompact.tasks.task import Task

log = logging.getLogger(__name__)


def run(job: Job, tasks: Sequence[Task]) -> None:
    """Run the episodes that have no grade yet, and then what `evaluation` and `timing` ask for."""
    config, folder, settings = job.config, Path(job.config.out), job.config.evaluation
    folder.mkdir(exist_ok=True)
    tasks = begin(job, tasks)
    write_task_list(folder, tasks, settings.difficulty_from)
    for arm, own in job.arms.items():
        Attempts(arm, own, attempts_of(arm, own, tasks)).run()
    write_predictions(folder, list(job.arms))
    if settings.pairs:
        log.info("%d pairs in %s", write_pairs(folder, read_episodes(folder)), folder / "data")
    record_budgets(folder, settings)
    grade_the_rest(config, tasks)
    if settings.official:
        rescore(config, tasks)
    if config.timing.after_steps:
        held = trunk_settings(config)
        run(Job(held, {TRUNK: held}), tasks)
        measure_timing(config, tasks)
