"""The `Grader` protocol, and the `Submission` that a grader is given."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

from autocompact.environments.sandboxes import Sandboxes
from autocompact.episode import Grade
from autocompact.sandbox.base import Sandbox
from autocompact.tasks.task import Task

VERSION = 2  # Each grade stores it. Raise it with any change that can alter a verdict.


class Grader(Protocol):
    """Decides whether an episode solved its task. One instance serves many episodes at once."""

    async def grade(self, submission: Submission) -> Grade:
        """Return the grade, whose `resolved` is the 0/1 reward.

        Equal patches to a task are graded once. Raise `InfrastructureError` if the patch is not
        at fault, so that the episode is retried and never scored 0 for it.
        """


class DoesNotApply(Exception):
    """Raised when a patch does not apply to the task's files. Such a patch scores 0."""


@dataclass(frozen=True)
class Submission:
    """One episode's patch and its task, with the sandboxes in which a grader can test it."""

    task: Task  # The whole task, with its hidden tests and its gold patch.
    patch: bytes  # The agent's changes to the repository, as a git diff.
    sandboxes: Sandboxes  # It opens sandboxes for any task.
    standard: Grader  # The built-in grader for this task, for a grader that builds on it.
    network: bool = False  # Whether the sandbox that `open` gives has a network.

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Sandbox]:
        """Open a fresh sandbox with the task's files and the whole patch applied."""
        async with self.sandboxes.open(self.task, self.network) as workspace:
            if self.patch.strip() and (applied := await workspace.apply(self.patch)).exit_code:
                raise DoesNotApply(f"The patch does not apply: {applied.text}")
            yield workspace.sandbox


def refused(reason: str) -> Grade:
    """Return a failing grade for a patch that cannot be tested, with the reason."""
    return Grade(False, reason, reason=reason, grader=VERSION)
