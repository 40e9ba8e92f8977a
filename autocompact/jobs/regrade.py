"""The grades that an evaluation needs beside its episodes' own: budget stops and gold patches.

A budget stop is the patch that an episode would have left, had it been stopped at a cost budget.
"""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from tqdm import tqdm

from autocompact.analysis.budgets import budgets_of, stops
from autocompact.analysis.task_list import ListedTask, read_task_list, update_task_list
from autocompact.config import Config
from autocompact.environments.sandboxes import Sandboxes
from autocompact.episode import Grade, Interim
from autocompact.errors import InfrastructureError
from autocompact.grading.grader import Grading
from autocompact.jobs.admit import where_they_run
from autocompact.jobs.sections import mode_of
from autocompact.records.cost import Meter
from autocompact.records.folder import episode_id, journal_path, read_manifest
from autocompact.records.journal import Journal, read_episode
from autocompact.tasks.load import is_generated
from autocompact.tasks.task import Task
from autocompact.utils.concurrency import for_each, retried
from autocompact.utils.stopping import run_loop

log = logging.getLogger(__name__)


def grade_the_rest(config: Config, tasks: Sequence[Task]) -> None:
    """Grade the budget stops and the gold and empty patches.

    This runs after the episodes, so that no GPU waits for it.
    """
    if config.evaluation.budgets != () or config.evaluation.gold:
        update_task_list(Path(config.out), where_they_run(config, tasks, _grade_tasks))


def _grade_tasks(config: Config, tasks: Sequence[Task]) -> list[ListedTask]:
    """Return these tasks' lines of the task list, with the gold and empty patches' verdicts."""
    run = Path(config.out)
    manifest = read_manifest(run)
    arms = {arm: manifest.settings(arm) for arm in manifest.identity}
    grader = Grading(config, Sandboxes(config), run / "grades", mode=mode_of(config))
    wanted = config.evaluation.gold and not is_generated(config.tasks)
    lines = {line.instance_id: line for line in read_task_list(run)}

    async def grade(task: Task, patch: bytes) -> Grade | None:
        try:
            return await retried(partial(grader.grade, task, patch), config.retries)
        except InfrastructureError as error:
            log.warning("a patch of %s stays ungraded until a rerun: %s", task.id, error)
            return None

    async def grade_task(task: Task) -> None:
        for journal, calls, patch in _ungraded(config, arms, task):
            if found := await grade(task, patch):
                verdicts = found.resolved, found.official
                journal.commit(Interim(calls, *verdicts, found.grader, found.timed_out))
        line = lines[task.id]
        # A failed gold patch is cached in `grades/`, and is rerun only if a limit has changed.
        needs_gold = wanted and task.gold_patch.strip() and not line.gold_passes
        if needs_gold and (found := await grade(task, task.gold_patch.encode())):
            line.gold_passes = found.official
        needs_empty = wanted and not task.answers and line.empty_passes is None
        if needs_empty and (found := await grade(task, b"")):
            line.empty_passes = found.resolved
        bar.update()

    with tqdm(desc="budget stops and gold patches", total=len(tasks), unit="task", delay=1) as bar:
        run_loop(for_each(tasks, grade_task, config.concurrency))
    return [lines[task.id] for task in tasks]


def _ungraded(
    config: Config, arms: dict[str, Config], task: Task
) -> Iterator[tuple[Journal, int, bytes]]:
    """Yield the journal, call count and patch of each of a task's stops that needs a grade."""
    for arm, settings in arms.items():
        budgets = budgets_of(Path(config.out), config.evaluation, settings)
        for repeat in range(config.repeats if budgets else 0):
            path = journal_path(Path(config.out), episode_id(arm, task.id, repeat))
            if (episode := read_episode(path, skim=True)) and episode.grade:
                found = stops(episode, Meter(episode, settings).spent, budgets)
                limit = config.limits.test_seconds
                open_ = [
                    s for s in found if not s.verdict or (s.verdict.timed_out or limit) < limit
                ]
                for patch, calls in {stop.patch: stop.calls for stop in open_}.items():
                    yield Journal(path, episode.start, episode), calls, patch
