"""`job=collect`: a judge corrects the base model's episodes, which become SFT data."""

import logging
from collections.abc import Sequence

from autocompact.annotation.export import export
from autocompact.jobs.episodes import Attempts, attempts_of, begin
from autocompact.jobs.recipe import Job
from autocompact.tasks.task import Task

log = logging.getLogger(__name__)


def run(job: Job, tasks: Sequence[Task]) -> None:
    """Run each task under the judge, and export the examples to `data/`."""
    [(arm, config)] = job.arms.items()
    tasks = begin(job, tasks)
    try:
        Attempts(arm, config, attempts_of(arm, config, tasks)).run(judged=True)
    finally:  # What is finished is exported even if a cap or a quota has stopped the job.
        log.info("%d examples in %s/data", export(config).examples, config.out)
