"""The tests that a sandbox back end must pass. They need only pytest."""

import asyncio
import random
import secrets
import select
import socket
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext, suppress
from functools import wraps
from pathlib import Path
from typing import Any

import pytest
from msgspec.structs import replace

from autocompact.config import RolloutConfig, SandboxConfig
from autocompact.environments.backends import SandboxBackend
from autocompact.environments.sandboxes import Sandboxes
from autocompact.environments.workspace import Workspace
from autocompact.grading.grader import Grading
from autocompact.sandbox.base import Result, shell
from autocompact.tasks.task import Image, InlineFiles, Task
from autocompact.utils import plugins

_SECONDS = 30
# The task only adds files, so it fits the repository of any image.
_TASK = Task(
    id="contract",
    statement="Write contract_fix.py, which sets ANSWER to 42.",
    repository=InlineFiles({"README": "A task for the sandbox contract.\n"}),
    test_patch=(
        "--- /dev/null\n+++ b/contract_check.py\n@@ -0,0 +1,2 @@\n"
        "+from contract_fix import ANSWER\n"
        '+print("PASSED" if ANSWER == 42 else "FAILED", "contract_check.py::answer")\n'
    ),
    test_command="python contract_check.py",
    log_parser="parse_log_pytest",
    fail_to_pass=["contract_check.py::answer"],
)


def _in_event_loop[**P](test: Callable[P, Coroutine[Any, Any, None]]) -> Callable[P, None]:
    """Make an async test a plain one, so that pytest needs no plug-in to run it."""

    @wraps(test)
    def run(*arguments: P.args, **named: P.kwargs) -> None:
        asyncio.run(test(*arguments, **named))

    return run


def _require(condition: object, advice: str, found: object) -> None:
    if not condition:
        pytest.fail(f"The back end must {advice}. Found: {found!r:.600}", pytrace=False)


async def _run(workspace: Workspace, command: str, timeout: float = _SECONDS) -> Result:
    return await workspace.sandbox.run(command, timeout, 1 << 20, piped=True)


async def _expect(workspace: Workspace, command: str, output: str, advice: str) -> None:
    """Fail with the advice unless the command prints exactly this output."""
    found = await _run(workspace, command)
    _require(found.text == output, f"{advice}. `{command}` should print {output!r}", found)


async def _expect_ended(workspace: Workspace, advice: str) -> None:
    found = None
    with suppress(Exception):  # A sandbox that has ended may refuse in any way.
        found = await _run(workspace, "echo alive")
    _require(not found or found.text != "alive\n", advice, found)


class SandboxContract:
    """Tests a sandbox back end, by opening its sandboxes as a job does.

    Subclass it in a test file of your own, and run that file with pytest:

        class TestMyBackend(SandboxContract):
            backend = MyBackend()

    At most two sandboxes are open at once. Each failure says what to change.
    """

    backend: SandboxBackend | str  # An instance, or a name as `sandbox.backend` takes it.
    image: str | None = None  # An image with a repository at /testbed. Unset: a task with none.

    @pytest.fixture(autouse=True)
    def _set_up(self) -> Iterator[None]:
        with self._configured():
            yield

    @contextmanager
    def _configured(self) -> Iterator[None]:
        given = self.backend
        with nullcontext(given) if isinstance(given, str) else plugins.named(given) as name:
            self._config = RolloutConfig(sandbox=SandboxConfig(backend=name))
            self._task = replace(_TASK, repository=Image(self.image)) if self.image else _TASK
            self._sandboxes = Sandboxes(self._config)
            self._sandboxes.check([self._task])
            yield

    def _open(self) -> AbstractAsyncContextManager[Workspace]:
        return self._sandboxes.open(self._task)

    @_in_event_loop
    async def test_each_command_has_a_fresh_shell_and_files_and_processes_last(self) -> None:
        """Check what lasts between commands, and that a background process blocks no reply."""
        wait = "for i in {1..100}; do [ -e /tmp/%s ] && break; sleep 0.1; done"
        job = f"({wait % 'go'}; echo printing && echo late >/tmp/late) &"
        async with self._open() as opened:
            await _expect(opened, "id -u", "0\n", "run commands as root")
            await _run(opened, "export KEPT=1; echo kept >/tmp/file; cd /tmp")
            await _expect(opened, 'echo "$PWD[$KEPT]"', "/testbed[]\n", "start a new shell")
            await _expect(opened, "cat /tmp/file", "kept\n", "keep files between commands")
            advice = "return when the shell exits, though a background process holds its output"
            await _expect(opened, f"{job} echo started", "started\n", advice)
            advice = "keep a background process alive, also when it prints, and drop its output"
            later = f"touch /tmp/go; {wait % 'late'}; cat /tmp/late"
            await _expect(opened, later, "late\n", advice)

    @_in_event_loop
    async def test_exit_codes_and_merged_output(self) -> None:
        """Check that a result has the shell's exit code, and both output streams in order."""
        async with self._open() as opened:
            advice = "send standard output and standard error to one pipe, as `2>&1` does"
            await _expect(opened, "echo a; echo b >&2; echo c", "a\nb\nc\n", advice)
            advice = "collect output through a pipe, not a file, when `piped` is set"
            await _expect(opened, "echo a; echo b >/dev/stderr; echo c", "a\nb\nc\n", advice)
            for command, code in [("true", 0), ("exit 3", 3), ("kill -9 $$", 137)]:
                found = await _run(opened, command)
                advice = f"return exit code {code} for `{command}`, and not set `timed_out`"
                _require((found.exit_code, found.timed_out) == (code, False), advice, found)

    @_in_event_loop
    async def test_bytes_pass_unchanged_and_long_output_loses_its_middle(self) -> None:
        """Check binary input and output of several megabytes, and the limit on output."""
        data = random.Random(0).randbytes(4 << 20)
        async with self._open() as opened:
            found = await _run(opened, "cat")
            _require(found == Result(b"", 0), "close the input when `stdin` is empty", found)
            found = await opened.sandbox.run("cat", _SECONDS, len(data), data)
            advice = f"pass {len(data)} bytes in and out unchanged, with no decoding or terminal"
            _require(found == Result(data, 0), advice, (len(found.output), found))
            found = await opened.sandbox.run("cat", _SECONDS, 100, data)
            advice = "return all the output, or at least `limit` bytes of each of its ends"
            _require(found == Result(data[:51] + data[-50:], 0, cut=True), advice, found)

    @_in_event_loop
    async def test_a_timeout_ends_the_command_and_the_sandbox_lives(self) -> None:
        """Check that a timeout kills the command and its children, and nothing else."""
        is_running = "sleep 0.2; grep -c sleep /proc/$(</tmp/%s)/cmdline 2>/dev/null | grep 1"
        async with self._open() as opened:
            await _run(opened, "sleep 300 & echo $! >/tmp/earlier")
            found = await _run(opened, "echo begun; sleep 10 & echo $! >/tmp/child; wait", 2)
            _require(found.timed_out, "kill a command at `timeout`, and set `timed_out`", found)
            _require(found.text == "begun\n", "return the output from before a timeout", found)
            advice = "kill a command's children at its timeout, and keep the sandbox"
            await _expect(opened, is_running % "child", "", advice)
            advice = "spare the processes of earlier commands at a timeout"
            await _expect(opened, is_running % "earlier", "1\n", advice)

    @_in_event_loop
    async def test_sandboxes_are_separate(self) -> None:
        """Check that a sandbox sees no file of another, whether that one is open or closed."""
        look = "cat /tmp/mark /testbed/mark 2>/dev/null"
        async with self._open() as first:
            await _run(first, "echo first | tee /tmp/mark /testbed/mark")
            async with self._open() as second:
                await _expect(second, look, "", "give each sandbox a file system of its own")
            await _expect(first, look, "first\nfirst\n", "keep a sandbox when another one closes")
        async with self._open() as third:
            await _expect(third, look, "", "start each sandbox afresh from its image")

    @_in_event_loop
    async def test_nothing_of_the_host_is_visible(
        self, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        """Check that this machine's variables, files and loopback servers are out of reach."""
        monkeypatch.setenv("AUTOCOMPACT_CONTRACT", secret := secrets.token_hex(8))
        (file := tmp_path / "private").write_text(secret)
        with socket.create_server(("127.0.0.1", 0)) as server:
            async with self._open() as opened:
                # The output may hold real keys, so a failure does not print it.
                found = await _run(opened, "env; cat /proc/*/environ")
                advice = "pass none of this machine's environment variables to a sandbox"
                _require(secret not in found.text, advice, "AUTOCOMPACT_CONTRACT")
                advice = "mount none of this machine's folders"
                await _expect(opened, shell(t"cat {file} 2>/dev/null"), "", advice)
                await _run(opened, f"echo >/dev/tcp/127.0.0.1/{server.getsockname()[1]}")
            reached, _, _ = select.select([server], [], [], 0)
            _require(not reached, "keep a sandbox off this machine's loopback", "a connection")

    @_in_event_loop
    async def test_there_is_no_network(self) -> None:
        """Check that the sandbox has no route, so that an agent cannot download the fix."""
        routes = "grep -hsvE '^(Iface|lo)\\s|\\slo$' /proc/net/route /proc/net/ipv6_route"
        advice = (
            "give a sandbox no network unless `environment.network` is set. If your service blocks "
            "traffic with a firewall instead, override this test with a check of that"
        )
        async with self._open() as opened:
            await _expect(opened, routes, "", advice)

    @_in_event_loop
    async def test_closing_ends_the_sandbox_also_on_cancellation(self) -> None:
        """Check that a sandbox runs nothing after its block, however the block was left."""
        async with self._open() as opened:
            await _run(opened, "true")
        await _expect_ended(opened, "end the sandbox when the block of `open` ends")
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as deadline, self._open() as opened:
                deadline.reschedule(asyncio.get_running_loop().time() + 0.5)
                found = await _run(opened, "sleep 10")
                _require(False, "let `run` be cancelled, and so not block the event loop", found)
        await _expect_ended(opened, "end the sandbox also after `run` has been cancelled")

    @_in_event_loop
    async def test_a_fix_is_recorded_and_graded(self) -> None:
        """Check that a fix becomes a patch that scores 1, and that the empty patch scores 0."""
        async with self._open() as opened:
            await _run(opened, "echo 'ANSWER = 42' >contract_fix.py")
            patch = await opened.patch() or b""
        advice = "use an image with git and GNU's core, diff and find utilities"
        _require(b"+ANSWER = 42" in patch, f"{advice}, so that a patch can be recorded", patch)
        grading = Grading(self._config, self._sandboxes)
        grade = await grading.grade(self._task, patch)
        _require(grade.resolved, "use an image with `python`, so that a right fix passes", grade)
        grade = await grading.grade(self._task, b"")
        _require(not grade.resolved, "start afresh, so that the empty patch fails", grade)
