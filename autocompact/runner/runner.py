"""Runs episodes to their grade, from wherever their journals stand."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from autocompact.agent.loop import Agent, Reviewer
from autocompact.agent.tools import tool_schemas
from autocompact.compaction import STRATEGIES
from autocompact.config import Config
from autocompact.episode import FORMAT_VERSION, Episode, Failure, Start
from autocompact.errors import InfrastructureError
from autocompact.journal import Journal
from autocompact.policies.base import Policy
from autocompact.prompts import load_prompts
from autocompact.runner.folder import journal_path
from autocompact.tasks.grader import Grader
from autocompact.tasks.task import Task
from autocompact.tasks.workspace import open_workspace

log = logging.getLogger(__name__)
Item = TypeVar("Item")


@dataclass(frozen=True)
class Attempt:
    """An episode to be run."""

    arm: str
    name: str  # Unique within the arm.
    task: Task
    member: int
    seed: int

    @property
    def id(self) -> str:
        return f"{self.arm}/{self.name}.{self.member}"


class Runner:
    def __init__(self, config: Config, policy: Policy, reviewer: Reviewer | None = None) -> None:
        self._config, self._policy, self._reviewer = config, policy, reviewer
        self._prompts = load_prompts(config.prompts)
        self._offers_compact = STRATEGIES[config.context.strategy].offers_tool
        self._grader = Grader(config.limits.test_seconds)
        self._slots = asyncio.Semaphore(config.concurrency)

    async def run(self, attempt: Attempt) -> Episode:
        """An episode that comes back without a grade is an `error`, and a rerun tries it again."""
        path = journal_path(Path(self._config.out), attempt.id)
        async with self._slots:
            for retry in range(self._config.retries + 1):
                await asyncio.sleep(min(30, 0.25 * (2**retry - 1)))
                journal = Journal(path, self._start(attempt))
                try:
                    await self._finish(journal, attempt.task)
                    break
                except InfrastructureError as error:
                    journal.commit(Failure(str(error)))
            else:
                log.warning("%s is an error: %s", attempt.id, journal.episode.failures[-1])
        return journal.episode

    async def _finish(self, journal: Journal, task: Task) -> None:
        episode = journal.episode
        if episode.reason is None:
            agent = Agent(
                self._config, self._prompts, self._policy, journal, task.statement, self._reviewer
            )
            async with open_workspace(task, episode.patch) as workspace:
                await agent.run(workspace)
        if episode.grade is None:
            journal.commit(await self._grader.grade(task, episode.patch))

    def _start(self, attempt: Attempt) -> Start:
        return Start(
            format=FORMAT_VERSION,
            id=attempt.id,
            task=attempt.task.id,
            arm=attempt.arm,
            member=attempt.member,
            seed=attempt.seed,
            tools=tool_schemas(self._offers_compact),
            vocabulary=self._policy.vocabulary,
        )


async def for_each(
    items: Iterable[Item], work: Callable[[Item], Awaitable[object]], at_once: int
) -> None:
    """The first exception cancels the rest, and is raised as itself."""
    queue = iter(items)

    async def worker() -> None:
        for item in queue:
            await work(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(at_once):
                group.create_task(worker())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
