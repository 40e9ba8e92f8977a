"""A task's repository in a sandbox, and the patch that holds the agent's changes to it."""

import asyncio
import io
import shlex
import tarfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from autocompact.errors import InfrastructureError
from autocompact.sandbox.base import BASELINE, REPOSITORY, Result, Sandbox
from autocompact.sandbox.bubblewrap import open_bubblewrap
from autocompact.tasks.environment import GIT_ATTRIBUTES, GIT_DEFAULTS, GIT_EXCLUDES, prepare
from autocompact.tasks.task import InlineFiles, Task

_SECONDS = 300
_PATCH_BYTES = 32 << 20
_PLAIN_GIT = "export " + " ".join(f"{key}={value}" for key, value in GIT_DEFAULTS.items())
# The harness has a git directory of its own, so the agent may commit, reset or delete .git.
_OUR_GIT = f"{_PLAIN_GIT} GIT_DIR={BASELINE} GIT_WORK_TREE={REPOSITORY}"
_EMPTY_GIT_DIRECTORY = {
    "HEAD": "ref: refs/heads/main\n",
    "refs/.keep": "",
    "objects/.keep": "",
    "info/attributes": GIT_ATTRIBUTES,
    "info/exclude": GIT_EXCLUDES,
}


@dataclass(frozen=True)
class Workspace:
    sandbox: Sandbox
    base: str  # The git tree that the task began with.

    async def patch(self) -> bytes | None:
        """None if the agent has made it unobtainable or too large."""
        diff = f"git diff-index --cached --patch --binary --no-renames {self.base}"
        script = f"{_OUR_GIT}; exec 2>/dev/null; git add --all --ignore-errors; exec {diff}"
        result = await self.sandbox.run(script, _SECONDS, _PATCH_BYTES)
        return None if result.exit_code or result.cut else result.output


@asynccontextmanager
async def open_repository(task: Task) -> AsyncIterator[Sandbox]:
    """A fresh sandbox with the task's files, and nothing of its tests or solution."""
    environment = await asyncio.to_thread(prepare, task.repository)
    async with open_bubblewrap(environment) as sandbox:
        if isinstance(task.repository, InlineFiles):
            files = {f"{REPOSITORY}/{path}": text for path, text in task.repository.files.items()}
            files |= {f"{BASELINE}/{path}": text for path, text in _EMPTY_GIT_DIRECTORY.items()}
            unpack = "tar -xmf - -C / --no-same-owner"
            expect(await sandbox.run(unpack, _SECONDS, 4096, _archive(files)), "unpacking")
        yield sandbox


@asynccontextmanager
async def open_workspace(task: Task, patch: bytes = b"") -> AsyncIterator[Workspace]:
    """`patch` restores the files of an episode that is being continued."""
    async with open_repository(task) as sandbox:
        script = f"{_OUR_GIT}; git add --all --force && exec git write-tree"
        base = expect(await sandbox.run(script, _SECONDS, 4096), "recording the base")
        if patch:
            expect(await apply_patch(sandbox, patch), "restoring the patch")
        yield Workspace(sandbox, base.split()[-1])


async def apply_patch(sandbox: Sandbox, patch: bytes, exclude: Sequence[str] = ()) -> Result:
    options = " ".join(shlex.quote(f"--exclude={pattern}") for pattern in exclude)
    script = f"{_OUR_GIT}; exec git apply --whitespace=nowarn {options}"
    return await sandbox.run(script, _SECONDS, 4096, patch)


def expect(result: Result, doing: str) -> str:
    output = result.output.decode(errors="replace")
    if result.exit_code:
        raise InfrastructureError(f"{doing} failed in the sandbox: {output}")
    return output


def _archive(files: dict[str, str]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for path, text in files.items():
            content, member = text.encode(), tarfile.TarInfo(path.lstrip("/"))
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
