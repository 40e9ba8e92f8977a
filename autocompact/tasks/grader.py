"""Grades a patch by the task's own tests, in a fresh sandbox."""

import asyncio
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace

from swebench.harness.log_parsers import PARSER_REGISTRY

from autocompact.episode import Grade
from autocompact.hashing import digest
from autocompact.tasks.task import Task
from autocompact.tasks.workspace import apply_patch, expect, open_repository

_LOG_BYTES = 64 << 20
_STORED_CHARACTERS = 8000
_REMEMBERED_GRADES = 10_000
_PASSING = {"PASSED", "XFAIL"}
_PATCHED_FILE = re.compile(r"^(?:--- a/|\+\+\+ b/|rename (?:from|to) )([^\t\r\n]+)", re.MULTILINE)


@dataclass
class _Slot:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    grade: Grade | None = None


class Grader:
    """The members of a group often write the same patch, which is graded once."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._slots: dict[str, _Slot] = {}

    async def grade(self, task: Task, patch: bytes) -> Grade:
        slot = self._slots.setdefault(digest(task.id, patch), _Slot())
        if len(self._slots) > _REMEMBERED_GRADES:
            del self._slots[next(iter(self._slots))]
        async with slot.lock:
            # One timeout may be the machine's fault; two are the patch's.
            slot.grade = (
                slot.grade
                or await self._run_tests(task, patch)
                or await self._run_tests(task, patch)
                or Grade(False, f"The tests timed out twice, after {self._timeout:g} seconds.")
            )
            return slot.grade

    async def _run_tests(self, task: Task, patch: bytes) -> Grade | None:
        async with open_repository(task) as sandbox:
            # The tests go in first: if they do not apply, the fault cannot be the candidate's.
            if task.test_patch.strip():
                expect(await apply_patch(sandbox, task.test_patch.encode()), "the test patch")
            if patch.strip():
                tests = set(_PATCHED_FILE.findall(task.test_patch))
                literal = [re.sub(r"([*?[\\])", r"\\\1", path) for path in sorted(tests)]
                applied = await apply_patch(sandbox, patch, exclude=literal)
                if applied.exit_code:
                    cause = applied.output.decode(errors="replace")
                    return Grade(False, f"The patch does not apply: {cause}")
            result = await sandbox.run(task.test_command, self._timeout, _LOG_BYTES)
        if result.timed_out:
            return None
        log = result.output.decode(errors="replace")
        return Grade(is_resolved(task, _statuses(task, log)), log[-_STORED_CHARACTERS:])


def _statuses(task: Task, log: str) -> Mapping[str, str]:
    try:
        return dict(PARSER_REGISTRY[task.log_parser](log, SimpleNamespace(instance_id=task.id)))
    except (IndexError, ValueError):
        return {}  # The patch can print lines that trip a parser. That must not stop a run.


def is_resolved(task: Task, statuses: Mapping[str, str]) -> bool:
    def holds(test: str, allowed: set[str]) -> bool:
        if test in statuses or test.count("[") <= test.count("]"):
            return statuses.get(test) in allowed
        # The data set cut this id at a space, so it stands for every test that it begins.
        found = {status for name, status in statuses.items() if name.startswith(test)}
        return bool(found) and found <= allowed

    return all(holds(test, _PASSING) for test in task.fail_to_pass) and all(
        holds(test, _PASSING | {"SKIPPED"}) for test in task.pass_to_pass
    )
