"""Grades a patch by the task's own tests, in fresh sandboxes.

The gold patch is the task's known solution. It tells a fault of the patch from a fault of the
machine or of the controls (the tests that we add to catch a forgery). A run is called guarded if it
has the controls.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from weakref import WeakValueDictionary

import msgspec

from autocompact.config import Mode
from autocompact.environments.sandboxes import Sandboxes
from autocompact.environments.workspace import BASE, DIFF, PATCH_BYTES
from autocompact.episode import Grade
from autocompact.errors import InfrastructureError, UserError
from autocompact.grading.base import Submission, refused
from autocompact.grading.protected import protected_changes
from autocompact.grading.reasons import as_grade, readable_log
from autocompact.grading.trial import Run, run_tests
from autocompact.sandbox.base import MOST_LOSSES
from autocompact.tasks.official import PARSERS
from autocompact.tasks.patches import Change, paths_of, split_patch, without
from autocompact.tasks.task import Task
from autocompact.utils.cache import cache_folder, read_cached
from autocompact.utils.files import write_atomically

type LogReader = Callable[[str, str], None]  # It is given a heading and a whole log.
type Key = Callable[[Task], Awaitable[str]]  # It hashes all that a task's grades depend on.

# How many tries the tests get, by how they were cut short, since the machine may be the cause.
# A timeout is not retried, because timing the gold patch finds its cause sooner.
_TRIES = {None: 1, "timed out": 1, "were killed": 2, "broke their sandbox": MOST_LOSSES}
# In training, the tests get ten times the gold patch's time, and at least a minute.
_TIMES_GOLD, _FLOOR_SECONDS = 10, 60
# This applies the patch to the index alone, and prints git's own diff of the result. So we parse
# only git's format, whatever the form of the patch.
_RESTATE = (
    'said=$(git apply --cached --whitespace=nowarn 2>&1) || { code=$?; echo "$said"; exit $code; }'
    f"; exec git {DIFF} --cached {BASE} 2>/dev/null"
)


class _Reference(msgspec.Struct):
    """The outcome of a guarded run with the gold patch, or with no patch if the task has none."""

    passed: bool
    tripped: frozenset[str]
    seconds: float
    has_ended: bool


class HiddenTests:
    """Grades a task that has tests. It runs them with controls, which catch a forged result."""

    def __init__(
        self, sandboxes: Sandboxes, timeout: float, mode: Mode, key: Key, show_log: LogReader | None
    ) -> None:
        self._sandboxes, self._timeout, self._mode = sandboxes, timeout, mode
        self._network, self._key, self._show_log = mode.network, key, show_log
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._references: dict[str, _Reference] = {}

    async def grade(self, submission: Submission) -> Grade:
        """Run the task's tests on the patch, and return the reward and the official verdict."""
        if not (submission.task.fail_to_pass and submission.task.log_parser in PARSERS):
            raise UserError(
                f"{submission.task.id} needs `fail_to_pass` and a `log_parser` of swebench's, or "
                "the recipe needs a `grader` of your own"
            )
        return await self._grade(submission.task, submission.patch)

    async def _grade(self, task: Task, patch: bytes, loose: bool = True) -> Grade:
        """Return the patch's grade, in these steps:

        1. Split the patch by file, and drop its changes to protected files. If git cannot apply it
           and `loose` is set, fit it with `patch --fuzz` and start again.
        2. Run the tests with the controls. If they fail and the controls may be the cause, run them
           again without.
        3. If the tests were cut short, check that the machine is not at fault.
        4. If they passed, keep the tripped controls that the gold patch does not trip too.
        5. If the official verdict is wanted and needs a dropped change, run the tests for it.
        6. Give the run and the tripped controls to `as_grade`, which sets `resolved`.
        """
        is_gold = bool(patch.strip()) and patch == task.gold_patch.encode()
        seconds = self._timeout if is_gold else await self._seconds(task)
        async with self._sandboxes.open(task, self._network) as workspace:
            restated = await workspace.git(_RESTATE, patch, PATCH_BYTES) if patch.strip() else None
            if not (is_refused := bool(restated and (restated.exit_code or restated.cut))):
                changes = split_patch(restated.output) if restated else []
                ignored = await protected_changes(task, changes, workspace)
                kept = without(changes, ignored)
                guarded = bool(kept)  # An empty patch can forge nothing, so it needs no controls.
                first = await run_tests(task, kept, workspace, seconds, guarded, self._network)
        if is_refused:
            if loose and (fitted := await self._fit(task, patch)):
                return await self._grade(task, fitted, loose=False)
            return refused(f"The patch does not apply: {restated and restated.text[:1000]}")
        guarded_run = await self._run(task, kept, seconds, guarded, first)
        if is_gold:
            self._remember(await self._key(task), guarded_run)
        run = guarded_run
        if _may_be_disturbed(guarded_run) and not await self._is_undisturbed(task):
            run = await self._run(task, kept, seconds)
        if run.cut_short and not is_gold:
            await self._check_machine(task, run, seconds)
        tripped = guarded_run.verdict.tripped if run.passed else frozenset()
        if tripped:
            tripped -= await self._excused(task)
        official = run.verdict.official
        if self._mode.official and (whole := _for_official(task, changes, ignored)):
            official = (await self._run(task, whole, seconds)).verdict.official
        if self._show_log:
            whose = "gold" if is_gold else "given" if changes else "empty"
            self._show_log(f"{task.id}, with the {whose} patch", readable_log(run))
        return msgspec.structs.replace(
            as_grade(run, tripped, ignored, is_empty=not changes),
            official=official and bool(changes),
            timed_out=self._timeout if run.cut_short == "timed out" else None,
        )

    async def _seconds(self, task: Task) -> float:
        """Return the tests' time limit.

        An evaluation allows the whole configured limit, as the official harness does. Training
        shortens it to a multiple of the gold patch's time, once that is known.
        """
        if self._mode.trains and (known := self._known(await self._key(task))):
            generous = max(_FLOOR_SECONDS, _TIMES_GOLD * known.seconds)
            return min(self._timeout, generous) if known.passed else self._timeout
        return self._timeout

    async def _run_once(
        self, task: Task, changes: Sequence[Change], seconds: float, guarded: bool
    ) -> Run:
        """Run the tests once, in a fresh sandbox."""
        async with self._sandboxes.open(task, self._network) as workspace:
            return await run_tests(task, changes, workspace, seconds, guarded, self._network)

    async def _run(
        self,
        task: Task,
        changes: Sequence[Change],
        seconds: float,
        guarded: bool = False,
        run: Run | None = None,
    ) -> Run:
        """Run the tests until they end or have no tries left. `run` is a try already made."""
        tries = 1 if run else 0
        while not run or tries < _TRIES[run.cut_short]:
            run = await self._run_once(task, changes, seconds, guarded)
            tries += 1
        return run

    async def _check_machine(self, task: Task, run: Run, seconds: float) -> None:
        """Raise `InfrastructureError` if the tests are cut short with the gold patch too.

        The patch is then not at fault. After a timeout, the gold patch must also finish in half of
        the time limit.
        """
        gold = split_patch(task.gold_patch.encode())
        if not gold and run.cut_short == "timed out":  # The unfixed bug may itself be a hang.
            return
        # The gold patch must finish as many times as the patch was cut short. With a single run,
        # a machine that kills sandboxes at random could look healthy.
        for _ in range(_TRIES[run.cut_short]):
            again = await self._run_once(task, gold, seconds, guarded=False)
            if again.cut_short or (run.cut_short == "timed out" and again.seconds > seconds / 2):
                how = again.cut_short or f"took {again.seconds:.0f} s"
                raise InfrastructureError(
                    f"the tests {run.cut_short}, and with the gold patch they {how}. The machine "
                    f"is overloaded, or limits.test_seconds={self._timeout:g} or the sandbox is "
                    "too small"
                )

    async def _is_undisturbed(self, task: Task) -> bool:
        """Return whether the gold patch passes the required tests with the controls in place."""
        return bool(task.gold_patch.strip()) and (await self._reference(task)).passed

    async def _excused(self, task: Task) -> frozenset[str]:
        """Return the controls' findings with the gold patch, which count against no patch."""
        if not (reference := await self._reference(task)).has_ended:
            self._references.pop(await self._key(task), None)
            raise InfrastructureError("the tests did not end with the gold patch")
        return reference.tripped

    async def _reference(self, task: Task) -> _Reference:
        """Return the task's reference, and run the gold patch if none is known yet.

        Validating a task leaves its reference in this machine's cache.
        """
        key = await self._key(task)
        async with self._locks.setdefault(key, asyncio.Lock()):
            if known := self._known(key):
                return known
            gold = split_patch(task.gold_patch.encode())
            return self._remember(key, await self._run(task, gold, self._timeout, guarded=True))

    def _known(self, key: str) -> _Reference | None:
        """Return the reference from this job's memory or this machine's cache, if it is there."""
        return self._references.get(key) or read_cached(
            cache_folder("references") / key, _Reference
        )

    def _remember(self, key: str, run: Run) -> _Reference:
        """Keep a run as the task's reference, and return it.

        A run that failed may have been unlucky, so it is not kept beyond this job.
        """
        found = _Reference(run.passed, run.verdict.tripped, run.seconds, not run.cut_short)
        self._references[key] = found
        if run.passed:
            write_atomically(cache_folder("references") / key, msgspec.json.encode(found), False)
        return found

    async def _fit(self, task: Task, patch: bytes) -> bytes | None:
        """Apply a patch with `patch --fuzz`, and return the resulting diff, or None on failure.

        This is the official harness's last resort too. `patch` can write anywhere, so it gets a
        sandbox of its own.
        """
        async with self._sandboxes.open(task) as workspace:
            command = "patch --batch --forward --fuzz=5 --no-backup-if-mismatch -p1"
            applied = await workspace.git(command, patch.removesuffix(b"\n") + b"\n")
            return None if applied.exit_code else await workspace.patch()


def _may_be_disturbed(run: Run) -> bool:
    """Return whether the run failed in a way that the controls could have caused."""
    return not run.passed and bool(run.controls.added or run.verdict.tripped)


def _for_official(task: Task, changes: list[Change], ignored: list[Change]) -> list[Change]:
    """Return the changes to test for the official verdict, or none if no further run is needed.

    None is needed if the official rules would drop every change that the reward ignores.
    """
    if task.eval_script:  # The script restores only the test files that existed before.
        restored = {change.old for change in split_patch(task.test_patch.encode())}
        return changes if any(change.path not in restored for change in ignored) else []
    tests = paths_of(task.test_patch)
    if all(change.path in tests for change in ignored):
        return []
    return [change for change in changes if change.path not in tests]
