"""Runs episodes to their grade, from wherever their journals stand."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from pathlib import Path

from autocompact.agent.loop import Agent
from autocompact.agent.review import Reviewer
from autocompact.agent.tools import tool_schemas
from autocompact.compaction import find_strategy
from autocompact.config import Config, HelperConfig
from autocompact.environments.sandboxes import Sandboxes
from autocompact.episode import FORMAT_VERSION, Episode, Failure, Start, Stop
from autocompact.errors import DiskFull, InfrastructureError, Rejected, SandboxLost, UserError
from autocompact.forks import fork_entries
from autocompact.grading.grader import Grader, refused
from autocompact.journal import Journal, read_episode
from autocompact.policies.base import Policy
from autocompact.policies.helper import Helper
from autocompact.policies.load import load_helper
from autocompact.prompts import load_prompts
from autocompact.runner.folder import discarded_path, episode_id, journal_path
from autocompact.runner.rebuild import EpisodeSandbox
from autocompact.sandbox.base import MOST_LOSSES
from autocompact.tasks.task import Task

log = logging.getLogger(__name__)

_TRIAL_SECONDS = 10  # An idle sandbox is watched for at most this long, to test the machine.
_UNREADABLE = "the agent left no work tree that can be read"
_BROKEN = f"the agent's commands broke their sandbox {MOST_LOSSES} times in a row"


@dataclass(frozen=True)
class Origin:
    """Where a fork begins."""

    journal: Path
    calls: int
    compact: bool = False


@dataclass(frozen=True)
class Attempt:
    """An episode to be run."""

    arm: str
    name: str  # Unique within the arm.
    task: Task
    member: int
    seed: int
    origin: Origin | None = None

    @property
    def id(self) -> str:
        return episode_id(self.arm, self.name, self.member)


class Runner:
    def __init__(self, config: Config, policy: Policy, reviewer: Reviewer | None = None) -> None:
        self._config, self._policy, self._reviewer = config, policy, reviewer
        self._prompts = load_prompts(config)
        self._offers_compact = find_strategy(config.context.strategy).offers_tool
        helper = config.compressor if config.context.may_compress else HelperConfig()
        self._compressor, self._compressor_config = load_helper(config, helper, "compressor")
        self._sandboxes = Sandboxes(config)
        self._grader = Grader(config, self._sandboxes, Path(config.out, "grades"))
        self._slots = asyncio.Semaphore(config.concurrency)
        self._turnstile = asyncio.Lock()

    async def run(self, attempt: Attempt) -> Episode:
        """An episode that comes back without a grade is an `error`, and a rerun tries it again."""
        path = journal_path(Path(self._config.out), attempt.id)
        seconds = self._config.limits.command_seconds
        sandbox = EpisodeSandbox(self._sandboxes, attempt.task, seconds)
        async with self._slots, aclosing(sandbox):
            for retry in range(self._config.retries + 1):
                await pause_before(retry)
                async with self._turnstile:  # One begins in each turn of the event loop.
                    await asyncio.sleep(0)
                journal = self._open(path, attempt)
                try:
                    await self._finish(journal, attempt.task, sandbox)
                    break
                except InfrastructureError as error:
                    journal.commit(failure := Failure(str(error), isinstance(error, Rejected)))
                except UserError, OSError:  # The settings, or this machine, fail every episode.
                    raise
                except Exception as error:
                    log.exception("%s met a fault in autocompact or a plug-in", attempt.id)
                    journal = self._open(path, attempt)  # Half of a move must not be stored.
                    journal.commit(failure := Failure(repr(error), final=True))
                if failure.final or retry == self._config.retries:
                    log.warning("%s is an error: %s", attempt.id, failure.cause)
                    break
        return journal.episode

    def _open(self, path: Path, attempt: Attempt) -> Journal:
        journal = Journal(path, start := self._start(attempt))
        if (origin := attempt.origin) and not journal.episode.fork:
            if not (parent := read_episode(origin.journal)):
                raise UserError(f"there is no episode in {origin.journal}")
            journal.commit(*fork_entries(parent, start, origin.calls, origin.compact))
        return journal

    async def close(self) -> None:
        if self._compressor:
            await self._compressor.close()

    async def try_sandbox(self, task: Task, room: int = 0, seconds: float = 0) -> None:
        """Raise InfrastructureError unless a sandbox here lasts so long, and has so much disk."""
        try:
            async with self._sandboxes.open(task) as workspace:
                await asyncio.sleep(seconds)
                await workspace.check_room(room)
        except UserError as error:
            raise InfrastructureError(str(error)) from error

    async def _finish(self, journal: Journal, task: Task, sandbox: EpisodeSandbox) -> None:
        await self._play(journal, task, sandbox)
        await sandbox.aclose()
        episode = journal.episode
        if episode.grade and episode.grade.is_final(self._config.limits.test_seconds):
            return
        if episode.is_unreadable:
            journal.commit(refused(_BROKEN if episode.reason == "sandbox_broken" else _UNREADABLE))
        else:
            journal.commit(await self._grader.grade(task, episode.patch))

    async def _play(self, journal: Journal, task: Task, sandbox: EpisodeSandbox) -> None:
        """Run the agent to its end. Breaking its sandbox must not spare it a 0."""
        losses, furthest = 0, -1
        while journal.episode.reason is None:
            began = time.monotonic()
            try:
                if workspace := await sandbox.open(journal.episode):
                    await self._agent(journal, task).run(workspace)
                else:
                    self._start_again(journal)
            except SandboxLost as error:
                life = min(time.monotonic() - began, _TRIAL_SECONDS)
                await sandbox.aclose()
                room = self._config.sandbox.memory_bytes if isinstance(error, DiskFull) else 0
                await self.try_sandbox(task, room, life)  # An idle one must last as long.
                losses = 1 if journal.episode.steps > furthest else losses + 1
                furthest = max(furthest, journal.episode.steps)
                ending = [Stop("sandbox_broken")] if losses == MOST_LOSSES else []
                journal.commit(Failure(str(error)), *ending)

    def _agent(self, journal: Journal, task: Task) -> Agent:
        model, name = self._compressor or self._policy, f"{journal.episode.start.id} compressor"
        models = self._policy, Helper(model, self._compressor_config, name), self._reviewer
        return Agent(self._config, self._prompts, journal, task.statement, *models)

    def _start_again(self, journal: Journal) -> None:
        if journal.episode.is_at_fork:
            raise Rejected("its parent's commands, run again, do not give back the parent's files")
        aside = discarded_path(Path(self._config.out), name := journal.episode.start.id)
        log.warning("%s starts again, as its commands now give other files: see %s", name, aside)
        journal.start_again(aside)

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


async def pause_before(retry: int) -> None:
    await asyncio.sleep(min(30, 0.25 * (2**retry - 1)))


async def retried[Item](work: Callable[[], Awaitable[Item]], retries: int) -> Item:
    """For work with no journal. The last InfrastructureError is raised."""
    for retry in range(retries):
        with suppress(InfrastructureError):
            return await work()
        await pause_before(retry + 1)
    return await work()


async def for_each[Item](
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
