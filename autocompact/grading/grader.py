"""The entry point of grading, which chooses each task's grader and caches its grades."""

import asyncio
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec
from msgspec.structs import asdict, replace

from autocompact.config import EVALUATION, Mode, RolloutConfig
from autocompact.environments.sandboxes import Sandboxes
from autocompact.environments.sanitize import SANITIZE_VERSION
from autocompact.environments.workspace import PATCH_BYTES
from autocompact.episode import FORMAT_VERSION, Grade
from autocompact.errors import UserError
from autocompact.grading.answers import AnswerGrader
from autocompact.grading.base import VERSION, DoesNotApply, Grader, Submission, refused
from autocompact.grading.hidden_tests import HiddenTests, LogReader
from autocompact.tasks.task import Task
from autocompact.utils import plugins
from autocompact.utils.cache import read_cached
from autocompact.utils.files import write_atomically
from autocompact.utils.hashing import digest

# This package's source is part of the cache's key, so that no grade outlives a change of the rules.
_RULES = digest(*(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


class Grading:
    """Grades patches with the recipe's `grader`, or else by each task's tests or answers."""

    def __init__(
        self,
        config: RolloutConfig,
        sandboxes: Sandboxes,
        cache: Path | None = None,
        show_log: LogReader | None = None,
        mode: Mode = EVALUATION,
    ) -> None:
        """Set up the graders. `cache` is a folder in which to keep the grades.

        The cache saves time because the rollouts of a group often write the same patch.
        """
        self._sandboxes, self._cache, self._network = sandboxes, cache, mode.network
        self._own, seconds = load_grader(config), config.limits.test_seconds
        self._tests = HiddenTests(sandboxes, seconds, mode, self.key, show_log)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        limits = asdict(config.sandbox) | {"backend": plugins.fingerprint(config.sandbox.backend)}
        own = config.grader and plugins.fingerprint(config.grader)
        self._rules = FORMAT_VERSION, _RULES, SANITIZE_VERSION, limits, seconds, mode.network, own

    async def key(self, task: Task) -> str:
        """Return a hash of all that a grade depends on, apart from the patch."""
        return digest(task, (await self._sandboxes.environment(task)).digest, self._rules)

    async def grade(self, task: Task, patch: bytes) -> Grade:
        """Return the patch's grade, from the cache if it is there."""
        if len(patch) > PATCH_BYTES:
            return refused(f"The patch is larger than {PATCH_BYTES >> 20} MiB.")
        if not self._cache:
            return await self._grade(task, patch)
        key = digest(await self.key(task), patch)
        path = self._cache / key[:2] / f"{key}.json"
        async with self._locks.setdefault(key, asyncio.Lock()):
            if not (grade := read_cached(path, Grade)):
                grade = await self._grade(task, patch)
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, msgspec.json.encode(grade))
            return grade

    async def _grade(self, task: Task, patch: bytes) -> Grade:
        """Grade the patch with the user's grader, or else with the built-in one for this task."""
        standard: Grader = AnswerGrader() if task.answers else self._tests
        submission = Submission(task, patch, self._sandboxes, standard, self._network)
        try:
            grade = await (self._own or standard).grade(submission)
        except DoesNotApply as error:
            return refused(str(error))
        return replace(_checked(grade) if self._own else grade, grader=VERSION)


def load_grader(config: RolloutConfig) -> Grader | None:
    """Return the user's own grader, if the recipe names one."""
    return plugins.instance(config.grader, "grader", "grade") if config.grader else None


def _checked(grade: object) -> Grade:
    """Check the grade from a user's grader, and return it as a journal will read it back.

    `official` is set to `resolved`, so that the reported solve rate follows that grader.
    """
    if not isinstance(grade, Grade):
        raise UserError(f"grader: `grade` must return a Grade, not {type(grade).__name__}")
    try:
        stored = msgspec.json.decode(msgspec.json.encode(grade), type=Grade)
    except (TypeError, msgspec.ValidationError) as error:
        raise UserError(f"grader: its Grade has a value of the wrong type: {error}") from None
    return replace(stored, official=stored.resolved)
