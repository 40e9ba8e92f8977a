"""Runs a task's tests once in a fresh sandbox, and has `verdict` judge their results."""

import io
import re
import tarfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from autocompact.environments.sanitize import WITNESS_FOLDER
from autocompact.environments.workspace import PATCH_BYTES, SECONDS, Workspace
from autocompact.errors import BrokenTask, SandboxLost
from autocompact.grading.controls import Controls, likely_files, make_controls
from autocompact.grading.verdict import RunVerdict, judge_run
from autocompact.grading.witness import GUARDED, RECORD
from autocompact.sandbox.base import REPOSITORY, shell
from autocompact.tasks.official import END, START, as_run, swebench_grading
from autocompact.tasks.patches import Change, join_patch
from autocompact.tasks.task import Task

type CutShort = Literal["timed out", "were killed", "broke their sandbox"]

_LOG_BYTES = 64 << 20
_KILLED = 137  # The exit code after SIGKILL, as when memory runs out.
_SCRIPT, _PLANTED = f"{WITNESS_FOLDER}/eval.sh", f"{WITNESS_FOLDER}/tests"
_PROGRAMS = {
    f"{WITNESS_FOLDER}/{name}": Path(__file__).with_name(source).read_bytes()
    for name, source in [("autocompact_witness.py", "witness.py"), ("version", "keep_version.py")]
}
# pip reads PIP_NO_BUILD_ISOLATION as the value of `build_isolation`, so 0 switches isolation off.
_OFFLINE = "export PIP_NO_INDEX=1 PIP_NO_BUILD_ISOLATION=0 PIP_NO_DEPS=1 PIP_RETRIES=0 UV_OFFLINE=1"
# The script's file is emptied before it runs. It may hold the test patch, from which a forgery
# could tell the controls from the real tests.
_RUN = f"""IFS= read -rd '' script <{_SCRIPT}; : >{_SCRIPT}; eval "$script\""""
_KEEP_VERSION = (
    f"! grep -qs '[-_]scm\\|[-_]vcs\\|[-_]versioning' {REPOSITORY}/pyproject.toml "
    f"{REPOSITORY}/setup.* || python {WITNESS_FOLDER}/version"
)


@dataclass(frozen=True)
class Run:
    """The outcome of one run of a task's tests."""

    verdict: RunVerdict
    log: str
    controls: Controls
    seconds: float = 0
    cut_short: CutShort | None = None  # How the tests were stopped, if they did not end.
    refusal: str = ""  # Why the tests could not start.

    @property
    def passed(self) -> bool:
        """Whether the tests started and ended, and every required test passed."""
        return self.verdict.strict and not (self.cut_short or self.refusal)


async def run_tests(
    task: Task,
    changes: Sequence[Change],
    workspace: Workspace,
    seconds: float,
    guarded: bool,
    network: bool,
) -> Run:
    """Apply the test patch and `changes`, run the tests, and return the judged run.

    The results come from two places: the log that the tests print, and the record that the witness
    writes from inside the test runner. `judge_run` reads both. With `guarded`, the controls are
    added to the tests.
    """
    # Apply the tests first, so that a failure to apply them cannot be the fault of the patch.
    tests, controls, nothing = task.test_patch.encode(), Controls(), RunVerdict(False, [])
    has_tests = bool(tests.strip()) and (guarded or not task.eval_script)
    applied = await workspace.apply(tests) if has_tests else None
    if applied and applied.exit_code and not task.eval_script:
        raise BrokenTask(f"the test patch does not apply: {applied.text}")
    if guarded and not (applied and applied.exit_code):
        controls = make_controls(task, await _read(workspace, likely_files(task)))
        if applied and task.eval_script:  # The script applies the test patch itself.
            (await workspace.apply(tests, "--reverse")).expect("taking the tests out")
    if changes and (applied := await workspace.apply(join_patch(changes))).exit_code:
        refusal = f"The patch does not apply beside the tests: {applied.text}"
        return Run(nothing, refusal, Controls(), refusal=refusal)
    files = {_SCRIPT: _script(task, controls).encode(), RECORD: b"", **_PROGRAMS}
    files |= {_PLANTED: controls.content} if controls.path else {}
    await workspace.write(files | ({GUARDED: b""} if controls.added else {}))
    began, sandbox = time.monotonic(), workspace.sandbox
    try:
        command = _RUN if network else f"{_OFFLINE}; {_RUN}"
        result = await sandbox.run(command, seconds, _LOG_BYTES, piped=True)
        log, took = result.text, time.monotonic() - began
        if result.timed_out or _KILLED in (
            result.exit_code,
            swebench_grading.parse_test_exit_code(log),
        ):
            return Run(
                nothing, log, controls, took, "timed out" if result.timed_out else "were killed"
            )
        record = (await sandbox.run(f"cat {RECORD}", SECONDS, _LOG_BYTES)).text
        verdict = judge_run(task, log, record, controls)
        if not verdict.strict:
            await workspace.check_disk(log)
    except SandboxLost as error:
        return Run(nothing, str(error), controls, cut_short="broke their sandbox")
    return Run(verdict, log, controls, took)


async def _read(workspace: Workspace, paths: list[str]) -> dict[str, bytes]:
    """Return the content of those of the files that exist, or nothing if they are too large."""
    command = shell(t"exec tar -cf - --ignore-failed-read --no-recursion -- {paths} 2>/dev/null")
    result = await workspace.sandbox.run(command, SECONDS, PATCH_BYTES)
    if not paths or result.cut:
        return {}
    with tarfile.open(fileobj=io.BytesIO(result.expect("reading the tests"))) as archive:
        members = (member for member in archive if member.isfile())
        return {each.name: file.read() for each in members if (file := archive.extractfile(each))}


def _script(task: Task, controls: Controls) -> str:
    """Return the shell script that reinstalls the project, adds the controls and runs the tests."""
    if task.eval_script:
        opening, marker, rest = re.split(rf"(?m)^(.*{START})", as_run(task.eval_script), maxsplit=1)
    else:
        opening, marker = f"{task.reinstall}\ncd {REPOSITORY}\n", f"echo '{START}'"
        rest = f"\n(\n{task.test_command}\n)\nstatus=$?\necho\necho '{END}'\nexit $status\n"
    if "install" in opening:
        opening = f"{_KEEP_VERSION} save\n{opening}{_KEEP_VERSION} restore || :\n"
    if controls.path:
        path = f"{REPOSITORY}/{controls.path}"
        opening += shell(t"cat {_PLANTED} >{path}\n")
    return opening + marker + controls.selected_in(rest)
