"""The contract that every back end keeps, for an image and for a task with none."""

import asyncio
import gc
import os
import re
import signal
import socket
from pathlib import Path

import pytest
from hypothesis import example, given, settings, strategies as st
from images import IMAGE_TASK
from support import TASK, patch_of, running, sandboxes

from autocompact.config import SandboxConfig
from autocompact.errors import InfrastructureError
from autocompact.sandbox import limits
from autocompact.sandbox.base import Environment
from autocompact.sandbox.bubblewrap import open_bubblewrap
from autocompact.tools.built_in import bash, edit


@pytest.fixture(
    params=[IMAGE_TASK, pytest.param(TASK, marks=pytest.mark.no_image)], ids=["image", "local"]
)
def task(request):
    return request.param


@pytest.fixture
def nohup():
    former = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    yield
    signal.signal(signal.SIGHUP, former)


@pytest.fixture
async def sandbox(backend):
    async with sandboxes(backend, cpus=1, memory_gb=0.25, processes=64).open(IMAGE_TASK) as opened:
        yield opened.sandbox


async def test_each_command_has_a_fresh_shell_and_files_and_processes_last(nohup, backend, task):
    async with sandboxes(backend).open(task) as workspace:
        sandbox = workspace.sandbox
        await bash(sandbox, 5, "export A=1; echo kept > f; cd /tmp; (sleep 0.2; echo late > g) &")
        later = 'until [ -s /tmp/g ]; do sleep 0.1; done; echo "$PWD[$A]"; cat f /tmp/g'
        assert await bash(sandbox, 5, later) == "/testbed[]\nkept\nlate\n"
        assert await bash(sandbox, 5, "echo no >&2; exit 3") == "no\n\n[exit code 3]"
        assert await bash(sandbox, 5, "grep SigIgn /proc/self/status") == f"SigIgn:\t{0:016}\n"
    async with sandboxes(backend).open(task) as other:
        assert "No such file" in await bash(other.sandbox, 5, "cat f /tmp/g")


async def test_no_network_host_files_or_host_environment(backend, task, tmp_path, monkeypatch):
    for name in ("OPENAI_API_KEY", "APPTAINERENV_KEY", "https_proxy"):
        monkeypatch.setenv(name, "sk-test-secret")
    (tmp_path / "private").write_text("sk-test-secret")
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        async with sandboxes(backend).open(task) as workspace:
            sandbox = workspace.sandbox
            looked = await bash(sandbox, 5, f"env; cat /proc/*/environ {tmp_path}/private")
            assert "sk-test-secret" not in looked
            assert "refused" in await bash(sandbox, 5, f"echo > /dev/tcp/127.0.0.1/{port}")
            assert await bash(sandbox, 5, "tail -n +2 /proc/net/route") == "[no output]"
            await bash(sandbox, 5, "touch /usr/autocompact-test")
            assert not Path("/usr/autocompact-test").exists()
            assert "check.py" not in await bash(sandbox, 5, "ls -a")


async def test_the_kernel_s_controls_are_mounted_read_only(sandbox):
    options = await bash(sandbox, 5, "findmnt -no VFS-OPTIONS -T /proc/sys/kernel | tail -n 1")
    assert options.startswith("ro,")


async def test_the_host_s_device_nodes_work_but_are_mounted_read_only(sandbox, backend):
    """Docker makes nodes of its own."""
    found = await bash(sandbox, 5, "echo > /dev/null && findmnt -no VFS-OPTIONS /dev/null")
    assert found.startswith("\n[exit" if backend["sandbox"]["backend"] == "docker" else "ro,")


async def test_commands_run_in_the_activated_environment_with_few_threads(sandbox):
    said = await bash(sandbox, 5, "echo $FROM_IMAGE $ACTIVATED $OPENBLAS_NUM_THREADS $HOME $LC_ALL")
    assert said == "yes yes 1 /root\n"


async def test_later_history_is_gone_and_earlier_tags_stay(sandbox):
    assert "fix add" not in await bash(sandbox, 5, "git log --all --reflog; grep -r 'fix add' .git")
    assert "exit code" in await bash(sandbox, 5, "git cat-file -e $(cat /later)")
    objects = "git cat-file --batch-all-objects --batch | grep -ac 'a + b'"
    assert (await bash(sandbox, 5, f"{objects}; GIT_DIR=/.baseline {objects}")).startswith("0\n0\n")
    state = await bash(sandbox, 5, "git describe; git remote; git status --short; git fsck")
    assert state == "v1\n M settings\n"


async def test_a_timeout_ends_the_command_s_whole_tree_and_the_episode_the_rest(backend):
    escapes = "sleep 300.17 & setsid sleep 300.17 & (env -i setsid sleep 300.17 &); sleep 300.17"
    async with sandboxes(backend).open(IMAGE_TASK) as workspace:
        sandbox = workspace.sandbox
        assert await bash(sandbox, 30, "(sleep 0.5; sleep 300.18; :) & echo up") == "up\n"
        assert await bash(sandbox, 1.2, f"echo begun; {escapes}") == (
            "begun\n\n[killed: the command timed out after 1.2 seconds]"
        )
        await bash(sandbox, 5, "sleep 0.1")
        assert (len(running("sleep", "300.17")), len(running("sleep", "300.18"))) == (0, 1)
        assert await bash(sandbox, 5, "ps -eo stat | grep -c '[TZ]'; :") == "1\n"  # The heading.
    assert running("sleep", "300.18") == []


async def test_what_the_agent_does_to_its_own_shell_is_no_infrastructure_error(sandbox):
    for command in [
        "kill -9 $$",
        "kill -9 $PPID",
        "kill -STOP $$",
        "kill -STOP $PPID",
        "kill -STOP -1; kill -STOP 0",
        "kill -9 -1; kill -9 0",
        "pkill -9 bash",
        "for signal in $(seq 31); do kill -$signal 1; done",
        "cat",
        "echo 'unclosed",
        "yes",
        "rm -rf /.spool/* /tmp/*; mkdir /.spool/folder",
        "cd /; rm -rf /testbed /.baseline",
    ]:
        await bash(sandbox, 0.3, command)
        assert await bash(sandbox, 5, "echo alive") == "alive\n", command
    await bash(sandbox, 5, "rm /usr/bin/head")
    await edit(sandbox, 5, "new.py", "", "two\nlines")
    assert await bash(sandbox, 5, "echo alive") == "alive\n"


async def test_memory_is_limited_and_filling_it_is_the_agent_s_own_affair(sandbox):
    hold = 'python -c \'import time; kept = b"x" * ({} << 20); time.sleep({}); print("held")\''
    assert await bash(sandbox, 20, hold.format(100, 0.6)) == "held\n"
    assert "held\n" not in await bash(sandbox, 20, hold.format(400, 0))
    many = await bash(sandbox, 20, f"for i in 1 2 3 4; do {hold.format(120, 3)} & done; wait")
    assert len(re.findall("^held$", many, re.MULTILINE)) <= 2
    await bash(sandbox, 20, "for i in $(seq 9); do head -c 100M /dev/zero > /dev/shm/$i; done")
    assert await bash(sandbox, 5, "rm /dev/shm/*; echo alive") == "alive\n"


async def test_processes_are_limited_and_using_them_up_is_the_agent_s_own_affair(sandbox):
    spawn = (
        "import os, time\nfor _ in range(300):\n"
        "  try: os.posix_spawnp('sleep', ['sleep', '300.19'], {})\n  except OSError: pass\n"
        "time.sleep(1)"
    )
    await bash(sandbox, 20, f'python -c "{spawn}"')
    assert len(running("sleep", "300.19")) < 64
    assert await bash(sandbox, 20, "echo alive | cat") == "alive\n"
    await bash(
        sandbox,
        2,
        "grow() { (($1)) && { grow $(($1 - 1)) & grow $(($1 - 1)) & }; sleep 3; }; grow 8",
    )
    await bash(sandbox, 5, "kill -9 -1")
    assert await bash(sandbox, 20, "echo alive | cat") == "alive\n"


async def test_the_sandbox_s_own_names_resolve(backend, task):
    look_up = "import socket as s; print(*map(s.gethostbyname, ['localhost', s.gethostname()]))"
    async with sandboxes(backend).open(task) as workspace:
        assert await bash(workspace.sandbox, 9, f'python -c "{look_up}"') == "127.0.0.1 127.0.0.1\n"


async def test_cpus_are_limited(sandbox):
    spin = "timeout 1 sh -c 'while :; do :; done'"
    used = await bash(sandbox, 20, f"TIMEFORMAT=%P; time {{ {spin} & {spin}; wait; }}")
    assert float(used) < 125  # Per cent of one CPU.


async def test_a_background_job_that_floods_its_output_harms_no_later_command(sandbox):
    await bash(sandbox, 5, "(sleep 0.2; yes; touch /tmp/full) &")
    await bash(sandbox, 30, "until [ -e /tmp/full ]; do sleep 0.1; done")
    assert await edit(sandbox, 5, "calc.py", "-", "+") == "Edited."
    assert "a + b" in await bash(sandbox, 5, "cat calc.py")


async def test_bytes_pass_unchanged_and_long_output_loses_its_middle(sandbox):
    data = bytes(range(256)) * 4000
    assert (await sandbox.run("cat", 10, 1 << 20, data)).output == data
    cut = await sandbox.run("cat", 10, 100, data)
    assert (cut.cut, cut.output) == (True, data[:51] + data[-50:])


@settings(max_examples=60)
@given(data=st.binary(max_size=40))
@example(data=b"\x01\x7f\\ \n\n\xc3")
def test_any_bytes_pass_unchanged_or_lose_only_their_middle(data):
    async def echo():
        async with sandboxes().open(TASK) as workspace:
            return await workspace.sandbox.run("cat", 5, 20, data)

    result = asyncio.run(echo())
    assert result.cut == (len(data) > 20)
    assert result.output == (data[:11] + data[-10:] if result.cut else data)


@pytest.mark.slow
async def test_no_exit_code_is_lost_under_load():
    """bash's own `wait` loses about one in 7,000."""

    async def many():
        async with sandboxes().open(TASK) as workspace:
            return {(await workspace.sandbox.run("exit 3", 5, 9)).exit_code for _ in range(5000)}

    assert await asyncio.gather(*(many() for _ in range(8))) == [{3}] * 8


async def test_a_sandbox_that_cannot_start_is_an_infrastructure_error(tmp_path):
    with pytest.raises(InfrastructureError, match="absent"):
        async with open_bubblewrap(Environment(f"{tmp_path}/absent"), SandboxConfig()) as sandbox:
            await sandbox.run("true", 5, 100)


async def test_the_harness_keeps_all_its_cpus():
    before = os.sched_getaffinity(0)
    async with sandboxes(cpus=1).open(TASK) as workspace:
        assert await bash(workspace.sandbox, 5, "env -i nproc") == "1\n"
    assert os.sched_getaffinity(0) == before


async def test_edit_replaces_one_exact_match_and_explains_the_rest(sandbox):
    name = "d/it's $(x).txt"
    assert await edit(sandbox, 5, name, "", "aaa\r\nb\r\n") == "Created."
    assert "cannot overwrite" in await edit(sandbox, 5, name, "", "lost")
    assert "more than once" in await edit(sandbox, 5, name, "aa", "c")
    assert "does not occur" in await edit(sandbox, 5, name, "z", "c")
    assert "cannot read" in await edit(sandbox, 5, "absent", "z", "c")
    assert await edit(sandbox, 5, name, "b", "é") == "Edited."
    assert await bash(sandbox, 5, "cat d/*") == "aaa\r\né\r\n"


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.no_image
async def test_a_closed_sandbox_leaves_nothing_that_fails_when_it_is_collected(backend):
    async with sandboxes(backend).open(TASK) as workspace:
        assert (await workspace.sandbox.run("echo up", 60, 100)).output == b"up\n"
    del workspace
    gc.collect()


async def test_a_sandbox_waits_while_the_host_is_short_of_memory(monkeypatch):
    memory = {"MemTotal": 100 << 30, "MemAvailable": 1 << 30}
    monkeypatch.setattr(limits, "host_memory", lambda field="MemTotal": memory[field])
    opening = asyncio.create_task(patch_of("true"))
    assert not (await asyncio.wait([opening], timeout=1.5))[0]
    memory["MemAvailable"] = 9 << 30
    assert await opening == b""
