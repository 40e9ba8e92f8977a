"""The interface that every sandbox back end has."""

import os
import re
import shlex
import socket
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from string.templatelib import Template
from typing import Protocol

from autocompact.config import SandboxConfig
from autocompact.errors import InfrastructureError
from autocompact.utils.hashing import digest

REPOSITORY = "/testbed"
BASELINE = "/.baseline"  # A git directory of the harness's own, apart from the agent's.
SPOOL = "/.spool"  # Where a command's input and output lie.
# Work that loses so many sandboxes in a row, on a machine that works, has broken them itself.
MOST_LOSSES = 8
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\n]*(?:\a|\x1b\\)|\(B)")


def without_colour(text: str) -> str:
    """Remove a terminal's control sequences. Setting NO_COLOR would change what tests see."""
    return _ESCAPE.sub("", text)


@dataclass(frozen=True)
class Environment:
    """What a sandbox starts from."""

    root: str  # A Docker image, or for the other back ends a folder.
    digest: str = ""  # Names the content that the root was made from.
    read_only: tuple[Path, ...] = ()  # Host paths that appear at their own place.
    variables: dict[str, str] = field(default_factory=dict)
    bare: bool = False  # The folder holds only links and empty folders.
    writable: bool = False  # Changes reach the folder. Only for preparing it.
    read_write: tuple[Path, ...] = ()  # Host folders that a build fills. Only bubblewrap has them.
    network: bool = False  # It reaches other machines, but not the host's loopback.
    is_raw: bool = (
        False  # The root is the task's own image, which each sandbox must first sanitize.
    )


@dataclass(frozen=True)
class Result:
    output: bytes  # Standard output and standard error, merged.
    exit_code: int
    timed_out: bool = False
    cut: bool = False  # The middle of the output was left out.

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace")

    @property
    def plain_text(self) -> str:
        return without_colour(self.text)

    def expect(self, doing: str) -> bytes:
        """The output of one of the harness's own commands, which must succeed."""
        if self.exit_code:
            raise InfrastructureError(f"{doing} failed in the sandbox: {self.text[-1000:]}")
        return self.output


class Sandbox(Protocol):
    async def run(
        self, command: str, timeout: float, limit: int, stdin: bytes = b"", piped: bool = False
    ) -> Result:
        """Run a command in a fresh shell in the repository, keeping `limit` bytes of output.

        With `piped`, no output is lost if the command opens /dev/stderr anew. That takes one more
        process, so the harness's own commands do without. Only a failure of the sandbox itself
        raises, as SandboxLost.
        """


type Opener = Callable[[Environment, SandboxConfig], AbstractAsyncContextManager[Sandbox]]


def owner(pid: int | None = None) -> str:
    """The label on all that a process starts: its machine, its number and its start time."""
    pid = pid or os.getpid()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    machine = digest(socket.gethostname(), boot, os.readlink("/proc/self/ns/pid"))[:12]
    started = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    return f"{machine}-{pid}-{started}"


def is_abandoned(label: str) -> bool:
    """Whether the label's owner has ended. Of another machine's processes we cannot tell."""
    machine, _, rest = label.partition("-")
    try:
        return owner().startswith(f"{machine}-") and owner(int(rest.partition("-")[0])) != label
    except FileNotFoundError, ProcessLookupError:
        return True
    except PermissionError:
        return False


def shell(template: Template) -> str:
    """Render a command, quoting each value as one word and each list as a word for each item.

    For example, `shell(t"cat {path}")` reads that one file, whatever characters its name has.
    """
    return "".join(part if isinstance(part, str) else _quoted(part.value) for part in template)


def _quoted(value: object) -> str:
    return shlex.join(map(str, value if isinstance(value, list) else [value]))
