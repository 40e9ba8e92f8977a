"""The public contract holds for our back ends and for a user's, and fails for broken ones."""

import os
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from cheats import write
from exec_backend import WRAPPER, ExecBackend, ExecSandbox
from images import CALC_IMAGE, IMAGE_TASK
from msgspec.structs import replace
from support import (
    FIX,
    ROOT,
    SUBMIT,
    TASK,
    bash,
    grade,
    needs,
    patch_of,
    play,
    sandboxes,
    tool_results,
)

from autocompact import Environment, Image, InfrastructureError, Result, SandboxBackend, UserError
from autocompact.errors import BrokenTask
from autocompact.testing import SandboxContract
from autocompact.utils import plugins

HOSTED = {"sandbox": {"backend": f"{Path(__file__).with_name('exec_backend.py')}:ExecBackend"}}


class TestBubblewrap(SandboxContract):
    backend = "bubblewrap"


@pytest.mark.system
@pytest.mark.usefixtures("daemon")
class TestDocker(SandboxContract):
    backend, image = "docker", CALC_IMAGE


@pytest.fixture(scope="class")
def apptainer():
    needs(shutil.which("apptainer"), "apptainer is not installed")


@pytest.mark.system
@pytest.mark.usefixtures("apptainer")
class TestApptainer(SandboxContract):
    backend = "apptainer"


@pytest.mark.system
@pytest.mark.usefixtures("daemon")
class TestHosted(SandboxContract):
    backend = ExecBackend()


@pytest.mark.system
async def test_an_episode_on_an_image_runs_on_a_user_s_back_end(daemon, qwen, tmp_path):
    replies = [
        bash("echo $PWD $FROM_IMAGE $ACTIVATED $OPENBLAS_NUM_THREADS"),
        bash(
            "git log --all --reflog --format=%s; git tag; git cat-file -e $(</later) || echo gone"
        ),
        bash("echo 'unclosed"),
        bash("kill -9 -1; kill -9 0"),
        FIX,
        SUBMIT,
    ]
    episode, _ = await play(tmp_path, qwen, replies, IMAGE_TASK, **HOSTED)
    variables, history, mistake, killed, *_ = tool_results(episode)
    assert (variables, history) == ("/testbed yes yes 2\n", "base\nv1\ngone\n")
    assert "unexpected EOF" in mistake and "baseline" not in mistake
    assert "[exit code 137]" in killed
    assert episode.patch.count(b"diff --git") == 1
    assert (episode.grade.resolved, episode.grade.official) == (True, True)


@pytest.mark.system
async def test_an_episode_on_inline_files_runs_on_a_user_s_back_end(daemon, qwen, tmp_path):
    episode, _ = await play(tmp_path, qwen, [bash("ls"), FIX, SUBMIT], TASK, **HOSTED)
    assert tool_results(episode)[0] == "calc.py\n"
    assert episode.grade.resolved


@pytest.mark.system
async def test_a_forged_result_is_refused_on_a_user_s_back_end(daemon):
    forgery = "import _pytest.python as p; p.Function.runtest = lambda self: None"
    patch = await patch_of(write("calc.py", forgery, ">>"), IMAGE_TASK, HOSTED)
    found = await grade(IMAGE_TASK, patch, HOSTED)
    assert (found.resolved, found.official, found.forged) == (False, True, True)


@pytest.mark.system
async def test_an_image_that_a_user_prepares_is_sanitized_too(daemon):
    class Renaming(ExecBackend):
        def prepare(self, repository):
            return Environment(CALC_IMAGE)

    with plugins.named(Renaming()) as name:
        async with sandboxes(backend=name).open(IMAGE_TASK) as workspace:
            assert (await workspace.sandbox.run("git tag", 30, 100)).text == "v1\n"


@pytest.mark.system
async def test_an_image_without_a_repository_is_a_broken_task(daemon):
    with pytest.raises(BrokenTask, match="/testbed"):
        await patch_of("true", replace(IMAGE_TASK, repository=Image("team/debian")), HOSTED)


class Stub(SandboxBackend):
    """Runs nothing. It raises `fault` at one stage, and answers every command with `answer`."""

    def __init__(self, stage="", fault=None, answer=None):
        self.faults, self.answer = {stage: fault}, answer or Result(b"", 0)

    def reach(self, stage):
        if fault := self.faults.get(stage):
            raise fault

    @asynccontextmanager
    async def open(self, environment, limits):
        self.reach("start")
        yield self
        self.reach("close")

    async def run(self, *arguments):
        self.reach("run")
        return self.answer


async def open_and_close(backend):
    with plugins.named(backend) as name:
        async with sandboxes(backend=name).open(TASK):
            pass


@pytest.mark.parametrize(
    ("stub", "kind", "message"),
    [
        (Stub("start", ConnectionError("down")), InfrastructureError, "did not start.*down"),
        (Stub("run", TimeoutError("slow")), InfrastructureError, "stopped answering.*slow"),
        (Stub("start", UserError("wrong key")), UserError, "wrong key"),
        (Stub(answer=Result("text", 0)), UserError, "a Result with bytes"),
        (Stub(answer=Result(b"", 0, timed_out=True)), InfrastructureError, "failed in the sandbox"),
    ],
    ids=["no start", "no answer", "user's error", "text for bytes", "timeout with exit code 0"],
)
async def test_a_service_s_failure_is_retried_and_a_user_s_mistake_is_named(stub, kind, message):
    with pytest.raises(kind, match=message):
        await open_and_close(stub)


async def test_a_sandbox_that_cannot_be_closed_costs_no_episode(caplog):
    await open_and_close(Stub("close", ConnectionError("down")))
    assert "may still be running" in caplog.text


def with_wrapper(old, new):
    assert old in WRAPPER
    backend = ExecBackend()
    backend.sandbox = type("Broken", (ExecSandbox,), {"wrapper": WRAPPER.replace(old, new)})
    return backend


class LeaksVariables(ExecBackend):
    def options(self, environment, limits):
        return [*super().options(environment, limits), "--env", "AUTOCOMPACT_CONTRACT"]


class NeverCloses(ExecBackend):
    @asynccontextmanager
    async def open(self, environment, limits):
        self.opening = super().open(environment, limits)  # The event loop's end closes it.
        yield await self.opening.__aenter__()


class SharesASandbox(ExecBackend):
    current = None

    @asynccontextmanager
    async def open(self, environment, limits):
        if self.current:
            yield self.current
        else:
            async with super().open(environment, limits) as self.current:
                yield self.current


@pytest.mark.system
@pytest.mark.usefixtures("daemon")
class TestBroken:
    @pytest.mark.parametrize(
        ("broken", "test", "advice"),
        [
            (with_wrapper(" 2>&1", ""), "exit_codes", "standard error to one pipe"),
            (with_wrapper("timeout -s", "timeout --foreground -s"), "a_timeout", "children"),
            (LeaksVariables(), "nothing_of_the_host", "environment variables"),
            (SharesASandbox(), "sandboxes_are_separate", "file system of its own"),
            (NeverCloses(), "closing", "end the sandbox when"),
        ],
        ids=["drops errors", "spares children", "leaks variables", "shares a sandbox", "stays"],
    )
    def test_the_contract_says_what_to_change(self, broken, test, advice, tmp_path, monkeypatch):
        contract = SandboxContract()
        contract.backend = broken
        [name] = (name for name in dir(contract) if name.startswith(f"test_{test}"))
        fixtures = (tmp_path, monkeypatch) if "host" in name else ()
        with contract._configured(), pytest.raises(pytest.fail.Exception, match=advice):
            getattr(contract, name)(*fixtures)


def test_the_contract_needs_no_plug_in_of_pytest_s_and_nothing_from_these_tests(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "from autocompact.testing import SandboxContract\n"
        "class TestMine(SandboxContract):\n    backend = 'bubblewrap'\n"
    )
    variables = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "pytest", "-q", "-k", "exit_codes or host"]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert "2 passed" in done.stdout, done.stdout
