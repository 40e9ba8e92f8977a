import asyncio
import os
import socket
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from support import TASK

from autocompact.agent.tools import bash, edit
from autocompact.errors import InfrastructureError
from autocompact.sandbox.base import Environment
from autocompact.sandbox.bubblewrap import open_bubblewrap
from autocompact.tasks.task import InlineFiles
from autocompact.tasks.workspace import open_repository, open_workspace


@pytest.fixture
async def sandbox():
    async with open_repository(TASK) as opened:
        yield opened


async def test_each_command_has_a_fresh_shell_and_files_and_processes_last(sandbox):
    await bash(sandbox, 5, "export A=1; echo kept > f; cd /tmp; (sleep 0.2; echo late > g) &")
    assert await bash(sandbox, 5, 'sleep 0.5; echo "$PWD[$A]"; cat f /tmp/g') == (
        "/testbed[]\nkept\nlate\n"
    )
    assert await bash(sandbox, 5, "echo no >&2; exit 3") == "no\n\n[exit code 3]"


async def test_no_network_host_files_or_host_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test-secret")
    (tmp_path / "private").write_text("sk-test-secret")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        async with open_repository(TASK) as sandbox:
            looked = await bash(sandbox, 5, f"env; cat /proc/*/environ {tmp_path}/private")
            assert "sk-test-secret" not in looked
            assert "refused" in await bash(sandbox, 5, f"echo > /dev/tcp/127.0.0.1/{port}")
            assert "Read-only" in await bash(sandbox, 5, "touch /usr/autocompact-test")
            assert "check.py" not in await bash(sandbox, 5, "ls -a")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root owns the device nodes")
async def test_the_host_s_device_nodes_work_but_are_mounted_read_only(sandbox):
    options = await bash(sandbox, 5, "echo > /dev/null && findmnt -no VFS-OPTIONS /dev/null")
    assert options.startswith("ro,")


def running(marker):
    def command(path):
        try:
            return path.read_bytes()
        except OSError:
            return b""

    return sum(command(p) == f"sleep\0{marker}\0".encode() for p in Path("/proc").glob("*/cmdline"))


async def test_a_timeout_ends_the_children_and_the_episode_ends_the_rest():
    async with open_repository(TASK) as sandbox:
        assert "timed out" in await bash(sandbox, 0.5, "sleep 300.17 & sleep 300.17")
        assert await bash(sandbox, 30, "sleep 300.18 & sleep 0.2; echo up") == "up\n"
        assert (running("300.17"), running("300.18")) == (0, 1)
    assert running("300.18") == 0


@pytest.mark.parametrize(
    "command",
    [
        "kill -9 $$",
        "kill -9 $PPID",
        "kill -INT 1; kill -HUP 1; kill -TERM 1; kill -9 1",
        "cat",
        "echo 'unclosed",
        "rm -rf /.spool/* /tmp/*",
        "rm -rf /testbed/* /.baseline/*",
        "yes",
    ],
)
async def test_what_the_agent_does_to_its_own_shell_is_no_infrastructure_error(sandbox, command):
    await bash(sandbox, 1, command)
    assert await bash(sandbox, 5, "echo alive") == "alive\n"


async def test_a_background_job_that_floods_its_output_harms_no_later_command(sandbox):
    await bash(sandbox, 5, "(sleep 0.2; yes; touch /tmp/full) &")
    await bash(sandbox, 30, "until [ -e /tmp/full ]; do sleep 0.1; done")
    assert await edit(sandbox, 5, "calc.py", "-", "+") == "Edited."
    assert "a + b" in await bash(sandbox, 5, "cat calc.py")


async def test_a_sandbox_that_cannot_start_is_an_infrastructure_error(tmp_path):
    with pytest.raises(InfrastructureError):
        async with open_bubblewrap(Environment(tree=tmp_path / "absent")) as sandbox:
            await sandbox.run("true", 5, 100)


@settings(max_examples=40)
@given(data=st.binary(max_size=40))
def test_bytes_pass_unchanged_or_lose_only_their_middle(data):
    async def echo():
        async with open_repository(TASK) as sandbox:
            return await sandbox.run("cat", 5, 20, data)

    result = asyncio.run(echo())
    assert result.cut == (len(data) > 20)
    assert result.output == (data[:11] + data[-10:] if result.cut else data)


async def test_edit_replaces_one_exact_match_and_explains_the_rest(sandbox):
    name = "d/it's $(x).txt"
    assert await edit(sandbox, 5, name, "", "aaa\r\nb\r\n") == "Created."
    assert "cannot overwrite" in await edit(sandbox, 5, name, "", "lost")
    assert "more than once" in await edit(sandbox, 5, name, "aa", "c")
    assert "does not occur" in await edit(sandbox, 5, name, "z", "c")
    assert "cannot read" in await edit(sandbox, 5, "absent", "z", "c")
    assert await edit(sandbox, 5, name, "b", "é") == "Edited."
    assert await bash(sandbox, 5, "cat d/*") == "aaa\r\né\r\n"


async def test_the_patch_holds_every_change_byte_for_byte():
    files = {"win.py": "a=1\r\nb=2\r\n", "old.py": "x\n", ".gitattributes": "* text=auto\n"}
    task = replace(TASK, repository=InlineFiles(files))
    changes = (
        r"sed -i s/2/3/ win.py; mv old.py 'new ü.py'; printf '\0\377' > data; chmod +x data;"
        " ln -s win.py link; git init -q; git config --global diff.noprefix true;"
        " git add -A; git -c user.name=a -c user.email=a@localhost commit -qm all"
    )
    listing = "stat -c '%A %N' *; sha256sum *"
    async with open_workspace(task) as workspace:
        assert await workspace.patch() == b""
        await bash(workspace.sandbox, 5, changes)
        patch, before = await workspace.patch(), await bash(workspace.sandbox, 5, listing)
    async with open_workspace(task, patch) as restored:
        assert await bash(restored.sandbox, 5, listing) == before
        assert await bash(restored.sandbox, 5, "cat win.py") == "a=1\r\nb=3\r\n"
        assert await restored.patch() == patch
