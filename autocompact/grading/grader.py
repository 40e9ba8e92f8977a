"""Grades a patch by the task's own tests, in fresh sandboxes."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec

from autocompact.config import Config
from autocompact.environments.sandboxes import Sandboxes
from autocompact.environments.seal import SEAL_VERSION, WITNESS_FOLDER
from autocompact.environments.workspace import BASE, DIFF, PATCH_BYTES, SECONDS, Workspace
from autocompact.episode import FORMAT_VERSION, Grade
from autocompact.errors import BrokenTask
from autocompact.files import write_atomically
from autocompact.grading.answers import grade_answers
from autocompact.grading.protected import protected_changes
from autocompact.grading.verdict import Verdict, judge_run
from autocompact.grading.witness import RECORD
from autocompact.hashing import digest
from autocompact.sandbox.base import REPOSITORY
from autocompact.tasks.official import END, START, as_run, grading
from autocompact.tasks.patches import Change, join_patch, paths_of, split_patch, without
from autocompact.tasks.task import Task

VERSION = 1  # Each grade stores it. Raise it with any change that can alter a verdict.
_LOG_BYTES = 64 << 20
_STORED_CHARACTERS = 8000
_STORED_NAMES = 20
_KILLED = 137
_WITNESS = Path(__file__).with_name("witness.py").read_bytes()
_RULES = digest(*(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
# pip reads the second as the value of `build_isolation`, so 0 switches isolation off.
_OFFLINE = "PIP_NO_INDEX=1 PIP_NO_BUILD_ISOLATION=0 PIP_NO_DEPS=1 PIP_RETRIES=0 UV_OFFLINE=1"
# Only the index changes, and git says in its own words what the patch does.
_RESTATE = (
    'said=$(git apply --cached --whitespace=nowarn 2>&1) || { code=$?; echo "$said"; exit $code; }'
    f"; exec git {DIFF} --cached {BASE} 2>/dev/null"
)


@dataclass(frozen=True)
class _Run:
    verdict: Verdict
    log: str


class Grader:
    def __init__(self, config: Config, sandboxes: Sandboxes, cache: Path | None = None) -> None:
        """`cache` is a folder of grades. The members of a group often write the same patch."""
        self._limits, self._timeout = config.sandbox, config.limits.test_seconds
        self._sandboxes, self._cache = sandboxes, cache
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def key(self, task: Task) -> str:
        """Names all that a grade depends on, apart from the patch."""
        content = (await self._sandboxes.environment(task)).digest
        rules = (FORMAT_VERSION, _RULES, SEAL_VERSION, self._sandboxes.backend(task))
        return digest(task, content, self._limits, self._timeout, rules)

    async def grade(self, task: Task, patch: bytes) -> Grade:
        return msgspec.structs.replace(await self._cached(task, patch), grader=VERSION)

    async def _cached(self, task: Task, patch: bytes) -> Grade:
        if len(patch) > PATCH_BYTES:
            return Grade(False, f"The patch is larger than {PATCH_BYTES >> 20} MiB.")
        if not self._cache:
            return await self._grade(task, patch)
        key = digest(await self.key(task), patch)
        path = self._cache / key[:2] / f"{key}.json"
        async with self._locks.setdefault(key, asyncio.Lock()):
            if not path.exists():
                grade = msgspec.structs.replace(await self._grade(task, patch), grader=VERSION)
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, msgspec.json.encode(grade))
            return msgspec.json.decode(path.read_bytes(), type=Grade)

    async def _grade(self, task: Task, patch: bytes, loose: bool = True) -> Grade:
        if task.answers:
            return await grade_answers(task, task.answers, patch, self._sandboxes)
        async with self._sandboxes.open(task) as workspace:
            restated = await workspace.git(_RESTATE, patch, PATCH_BYTES) if patch.strip() else None
            if not (refused := bool(restated and (restated.exit_code or restated.cut))):
                changes = split_patch(restated.output) if restated else []
                ignored = await protected_changes(task, changes, workspace)
                kept = without(changes, ignored)
                run = await self._run(task, kept, workspace)
        if refused:
            if loose and (fitted := await self._fit(task, patch)):
                return await self._grade(task, fitted, loose=False)
            return Grade(False, f"The patch does not apply: {restated and restated.text[:1000]}")
        run = run or await self._run_afresh(task, kept)
        official = run and run.verdict.official
        if whole := self._for_official(task, changes, ignored):
            other = await self._run_afresh(task, whole) or await self._run_afresh(task, whole)
            official = other and other.verdict.official
        return Grade(
            resolved=bool(run and run.verdict.strict and not _spells_results(task, run, kept)),
            output=run.log[-_STORED_CHARACTERS:] if run else self._unfinished(),
            official=bool(official and changes),
            ignored=tuple(change.path for change in ignored[:_STORED_NAMES]),
            failed=tuple(run.verdict.failed[:_STORED_NAMES]) if run else (),
        )

    def _unfinished(self) -> str:
        return f"Twice, the tests were killed or took over {self._timeout:g} seconds."

    def _for_official(
        self, task: Task, changes: list[Change], ignored: list[Change]
    ) -> list[Change]:
        """The changes for a run under the official rules: none if the reward's run was one."""
        if task.eval_script:  # It restores the test files that exist, and no others.
            restored = {change.old for change in split_patch(task.test_patch.encode())}
            return changes if any(change.path not in restored for change in ignored) else []
        tests = paths_of(task.test_patch)
        if all(change.path in tests for change in ignored):
            return []
        return [change for change in changes if change.path not in tests]

    async def _fit(self, task: Task, patch: bytes) -> bytes | None:
        """The official harness's last resort. It can write anywhere, so it gets its own sandbox."""
        async with self._sandboxes.open(task) as workspace:
            command = "patch --batch --forward --fuzz=5 --no-backup-if-mismatch -p1"
            applied = await workspace.git(command, patch)
            return None if applied.exit_code else await workspace.patch()

    async def _run_afresh(self, task: Task, changes: Sequence[Change]) -> _Run | None:
        async with self._sandboxes.open(task) as workspace:
            return await self._run(task, changes, workspace)

    async def _run(
        self, task: Task, changes: Sequence[Change], workspace: Workspace
    ) -> _Run | None:
        """None if the tests did not finish. Once may be the machine's fault; twice is not."""
        # The tests go in first: if they do not apply, the fault cannot be the candidate's.
        tests = b"" if task.eval_script else task.test_patch.encode()
        if tests.strip() and (applied := await workspace.apply(tests)).exit_code:
            raise BrokenTask(f"the test patch does not apply: {applied.text}")
        if changes and (applied := await workspace.apply(join_patch(changes))).exit_code:
            log = f"The patch does not apply beside the tests: {applied.text}"
            return _Run(Verdict(False, [], False), log)
        script = f"{WITNESS_FOLDER}/eval.sh"
        files = {script: _script(task).encode(), RECORD: b""}
        await workspace.write(files | {f"{WITNESS_FOLDER}/autocompact_witness.py": _WITNESS})
        sandbox = workspace.sandbox
        result = await sandbox.run(f"{_OFFLINE} bash {script}", self._timeout, _LOG_BYTES)
        log = result.text
        if _KILLED in (result.exit_code, grading.parse_test_exit_code(log)):
            return None
        record = (await sandbox.run(f"cat {RECORD}", SECONDS, _LOG_BYTES)).text
        verdict = judge_run(task, log, record)
        if not verdict.strict:
            await workspace.check_disk(log)
        return _Run(verdict, log)


def _script(task: Task) -> str:
    if task.eval_script:
        return as_run(task.eval_script)
    return (
        f"{task.reinstall}\ncd {REPOSITORY}\necho '{START}'\n"
        f"(\n{task.test_command}\n)\nstatus=$?\n"
        f"echo\necho '{END}'\nexit $status\n"
    )


def _spells_results(task: Task, run: _Run, changes: Sequence[Change]) -> bool:
    """With no witness only the log speaks, so a patch that could print its lines earns nothing."""
    if run.verdict.witnessed:
        return False
    added = b"\n".join(re.findall(rb"^\+(?!\+\+ ).*", join_patch(changes), re.MULTILINE))
    gold = task.gold_patch.encode()
    words = (word.encode() for word in ("PASSED", "XFAIL", "os._exit", *task.fail_to_pass))
    return any(word in added and word not in gold for word in words)
