"""The grades that an evaluation needs beside its episodes' own: budget stops and gold patches."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from tqdm import tqdm

from autocompact.config import Config
from autocompact.cost import Meter
from autocompact.environments.sandboxes import Sandboxes
from autocompact.episode import Grade, Interim
from autocompact.errors import InfrastructureError
from autocompact.evaluate.budgets import budgets_of, stops
from autocompact.evaluate.roster import read_roster, record_gold
from autocompact.grading.grader import Grader
from autocompact.journal import Journal, read_episode
from autocompact.runner.admit import where_they_run
from autocompact.runner.folder import episode_id, journal_path, read_manifest
from autocompact.runner.runner import for_each, retried
from autocompact.tasks.load import is_generated
from autocompact.tasks.task import Task

log = logging.getLogger(__name__)


def grade_the_rest(config: Config, tasks: Sequence[Task]) -> None:
    """After the episodes, so that no GPU waits for it."""
    if config.evaluation.budgets != () or config.evaluation.gold:
        record_gold(Path(config.out), dict(where_they_run(config, tasks, _grade_tasks)))


def _grade_tasks(config: Config, tasks: Sequence[Task]) -> list[tuple[str, bool]]:
    """Gives the official verdict on each gold patch that had none."""
    run, gold = Path(config.out), []
    manifest = read_manifest(run)
    arms = {arm: manifest.settings(arm) for arm in manifest.identity}
    grader = Grader(config, Sandboxes(config), run / "grades")
    wanted = config.evaluation.gold and not is_generated(config.tasks)
    unknown = {line.instance_id for line in read_roster(run) if wanted and line.gold_passes is None}

    async def grade(task: Task, patch: bytes) -> Grade | None:
        try:
            return await retried(partial(grader.grade, task, patch), config.retries)
        except InfrastructureError as error:
            log.warning("a patch of %s stays ungraded until a rerun: %s", task.id, error)
            return None

    async def grade_task(task: Task) -> None:
        for journal, calls, patch in _ungraded(config, arms, task):
            if found := await grade(task, patch):
                journal.commit(Interim(calls, found.resolved, found.official, found.grader))
        has_gold = task.id in unknown and task.gold_patch.strip()
        if has_gold and (found := await grade(task, task.gold_patch.encode())):
            gold.append((task.id, found.official))
        bar.update()

    with tqdm(desc="budget stops and gold patches", total=len(tasks), unit="task", delay=1) as bar:
        asyncio.run(for_each(tasks, grade_task, config.concurrency))
    return gold


def _ungraded(
    config: Config, arms: dict[str, Config], task: Task
) -> Iterator[tuple[Journal, int, bytes]]:
    for arm, settings in arms.items():
        budgets = budgets_of(Path(config.out), config, settings)
        for repeat in range(config.repeats if budgets else 0):
            path = journal_path(Path(config.out), episode_id(arm, task.id, repeat))
            if (episode := read_episode(path, skim=True)) and episode.grade:
                found = stops(episode, Meter(episode, settings).spent, budgets)
                for patch, calls in {s.patch: s.calls for s in found if not s.verdict}.items():
                    yield Journal(path, episode.start, episode), calls, patch
