"""Runs episodes to their grade, resuming each from its journal.

`Runner.run` opens the episode's journal (the file that records each move) and its sandbox. The
agent plays until the episode ends (`agent/scaffold.py`), and then its patch is graded
(`grading/grader.py`). The episode that comes back holds the grade, and any token ids and
log-probabilities that were sampled, from which `rl/` makes rewards and samples.

An arm is a named set of episodes in a run folder, such as one strategy's or GRPO's training
episodes. A fork is an episode that starts from a point in another episode, its parent.
"""

import asyncio
import logging
import time
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path

from autocompact.agent.review import Reviewer
from autocompact.agent.scaffold import Scaffold
from autocompact.config import EVALUATION, HelperConfig, Mode, RolloutConfig
from autocompact.environments.sandboxes import Sandboxes
from autocompact.episode import FORMAT_VERSION, Episode, Failure, Start, Stop
from autocompact.errors import DiskFull, InfrastructureError, Rejected, SandboxLost, UserError
from autocompact.grading.base import refused
from autocompact.grading.grader import Grading
from autocompact.models.base import Policy
from autocompact.models.helper import Helper
from autocompact.models.load import load_helper
from autocompact.records.folder import discarded_path, episode_id, journal_path
from autocompact.records.forks import fork_entries
from autocompact.records.journal import Journal, read_episode
from autocompact.rollout.rebuild import EpisodeSandbox
from autocompact.sandbox.base import MOST_LOSSES
from autocompact.tasks.task import Task
from autocompact.utils.concurrency import pause_before

log = logging.getLogger(__name__)

_TRIAL_SECONDS = 10  # An idle sandbox is watched for at most this long, to test the machine.
_UNREADABLE = "the agent left no work tree that can be read"
_BROKEN = f"the agent's commands broke their sandbox {MOST_LOSSES} times in a row"


@dataclass(frozen=True)
class Origin:
    """The point in a parent episode at which a fork begins."""

    journal: Path  # The parent's journal.
    calls: int  # The number of the parent's model calls that the fork inherits.
    compact: bool = False  # Whether the fork begins with a compaction.


@dataclass(frozen=True)
class Attempt:
    """An episode to be run."""

    arm: str
    name: str  # The name of its group, which is unique within the arm.
    task: Task
    member: int  # Its number among the group's rollouts.
    seed: int
    origin: Origin | None = None

    @property
    def id(self) -> str:
        """The episode's id, which also names its journal."""
        return episode_id(self.arm, self.name, self.member)


class Runner:
    """Runs episodes in this process: each gets a sandbox, an agent, retries and a grade."""

    def __init__(
        self,
        config: RolloutConfig,
        policy: Policy,
        reviewer: Reviewer | None = None,
        mode: Mode = EVALUATION,
    ) -> None:
        self._config, self._policy, self._reviewer = config, policy, reviewer
        self._scaffold = Scaffold(config, mode.trains)
        helper = config.compressor if config.context.may_compress else HelperConfig()
        self._compressor, self._compressor_config = load_helper(config, helper, "compressor")
        self._sandboxes = Sandboxes(config)
        self._grading = Grading(config, self._sandboxes, Path(config.out, "grades"), mode=mode)
        self._slots = asyncio.Semaphore(config.concurrency)
        self._turnstile = asyncio.Lock()

    async def run(self, attempt: Attempt) -> Episode:
        """Run or resume one episode, retrying infrastructure errors, and return it.

        An episode that comes back without a grade counts as an `error`, and a rerun tries it again.
        """
        path = journal_path(Path(self._config.out), attempt.id)
        seconds = self._config.limits.command_seconds
        sandbox = EpisodeSandbox(self._sandboxes, attempt.task, self._scaffold.tools, seconds)
        async with self._slots, aclosing(sandbox):
            for retry in range(self._config.retries + 1):
                await pause_before(retry)
                async with self._turnstile:  # Start one episode per turn of the event loop.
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
        """Open the episode's journal. A new fork's journal starts with its parent's entries."""
        journal = Journal(path, start := self._start(attempt))
        if (origin := attempt.origin) and not journal.episode.fork:
            if not (parent := read_episode(origin.journal)):
                raise UserError(f"there is no episode in {origin.journal}")
            journal.commit(*fork_entries(parent, start, origin.calls, origin.compact))
        return journal

    async def close(self) -> None:
        """Close the compressor's client, if there is one."""
        if self._compressor:
            await self._compressor.close()

    async def try_sandbox(self, task: Task, room: int = 0, seconds: float = 0) -> None:
        """Test this machine, and raise InfrastructureError if it is at fault.

        An idle sandbox must last for `seconds`, and have `room` bytes of free disk.
        """
        try:
            async with self._sandboxes.open(task) as workspace:
                await asyncio.sleep(seconds)
                await workspace.check_room(room)
        except UserError as error:
            raise InfrastructureError(str(error)) from error

    async def _finish(self, journal: Journal, task: Task, sandbox: EpisodeSandbox) -> None:
        """Play the episode to its end, and grade it unless it has a final grade already."""
        await self._play(journal, task, sandbox)
        await sandbox.aclose()
        episode = journal.episode
        if episode.grade and episode.grade.is_final(self._config.limits.test_seconds):
            return
        # Committing a grade stores it, and sets the episode's `grade` and so its `reward`.
        if episode.is_unreadable:
            journal.commit(refused(_BROKEN if episode.reason == "sandbox_broken" else _UNREADABLE))
        else:
            journal.commit(await self._grading.grade(task, episode.patch))

    async def _play(self, journal: Journal, task: Task, sandbox: EpisodeSandbox) -> None:
        """Run the agent until the episode ends, and rebuild its sandbox whenever that is lost.

        An agent that keeps breaking its sandbox scores 0. If that were an error, which has no
        reward, the agent could avoid a 0 by breaking its sandbox.
        """
        losses, furthest = 0, -1
        while journal.episode.reason is None:
            began = time.monotonic()
            try:
                if workspace := await sandbox.open(journal.episode):
                    models = self._policy, self._compressor_for(journal.episode), self._reviewer
                    await self._scaffold.play(journal, task, workspace, *models)
                else:
                    self._start_again(journal)
            except SandboxLost as error:
                life = min(time.monotonic() - began, _TRIAL_SECONDS)
                await sandbox.aclose()
                room = self._config.sandbox.memory_bytes if isinstance(error, DiskFull) else 0
                # Blame the agent only if an idle sandbox lasts as long as this one did.
                await self.try_sandbox(task, room, life)
                losses = 1 if journal.episode.steps > furthest else losses + 1
                furthest = max(furthest, journal.episode.steps)
                ending = [Stop("sandbox_broken")] if losses == MOST_LOSSES else []
                journal.commit(Failure(str(error)), *ending)

    def _compressor_for(self, episode: Episode) -> Helper:
        name = f"{episode.start.id} compressor"
        return Helper(self._compressor or self._policy, self._compressor_config, name)

    def _start_again(self, journal: Journal) -> None:
        """Set aside an episode whose sandbox cannot be rebuilt, and start it from the beginning."""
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
            tools=self._scaffold.schemas,
            vocabulary=self._policy.vocabulary,
        )
