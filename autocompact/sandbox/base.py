"""The interface of a sandbox, and the helpers that all back ends share."""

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
BASELINE = "/.baseline"  # The harness's own git directory, which records the task's start.
SPOOL = "/.spool"  # The folder for commands' input and output, and the harness's scratch files.
# An agent or a patch that loses this many sandboxes in a row on a healthy machine is the cause.
MOST_LOSSES = 8
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\n]*(?:\a|\x1b\\)|\(B)")


def without_colour(text: str) -> str:
    """Remove a terminal's control sequences from the text.

    Setting NO_COLOR instead would change what a task's tests see.
    """
    return _ESCAPE.sub("", text)


@dataclass(frozen=True)
class Environment:
    """What a sandbox starts from: an image or a root folder, and whether it has a network.

    A back end of your own needs to read only `root` and `network`.
    """

    root: (
        str  # The image's name, or "" if the task has none. For bubblewrap or Apptainer, a folder.
    )
    digest: str = ""  # A hash of the root's content. Cached grades are dropped when it changes.
    read_only: tuple[Path, ...] = ()  # Host paths that are mounted read-only, at the same path.
    variables: dict[str, str] = field(default_factory=dict)  # They are exported to each command.
    bare: bool = False  # The root folder holds only links and empty folders.
    writable: bool = False  # Changes are written to the root folder, in order to prepare it.
    read_write: tuple[Path, ...] = ()  # Host folders that a build under bubblewrap may write to.
    network: bool = False  # The sandbox may reach other machines, but not the host's loopback.


@dataclass(frozen=True)
class Result:
    """What a command printed, and how it ended."""

    output: bytes  # Standard output and standard error, merged in the order of writing.
    exit_code: int  # As a shell reports it: 128 + N for a command that signal N killed.
    timed_out: bool = False  # The command was killed at its timeout.
    cut: bool = False  # The middle of the output was left out.

    @property
    def text(self) -> str:
        """The output as text, with invalid UTF-8 replaced."""
        return self.output.decode(errors="replace")

    @property
    def plain_text(self) -> str:
        """The output as text, without a terminal's control sequences."""
        return without_colour(self.text)

    def expect(self, doing: str) -> bytes:
        """Return the output of a command that must succeed, or raise `InfrastructureError`.

        `doing` names the command in the error's message.
        """
        if self.exit_code:
            raise InfrastructureError(f"{doing} failed in the sandbox: {self.text[-1000:]}")
        return self.output


class Sandbox(Protocol):
    """An isolated machine that holds one task's repository at /testbed, and runs commands."""

    async def run(
        self, command: str, timeout: float, limit: int, stdin: bytes = b"", piped: bool = False
    ) -> Result:
        """Run a command in a fresh bash shell, and return its result when that shell exits.

        - The command starts in the repository, in the task's activated environment.
        - Files and background processes last until the sandbox closes, but shell variables and the
          working folder do not. A background process does not delay the result, and may go on
          printing.
        - `stdin` is the command's whole input. Input and output are any bytes, and may be tens of
          megabytes long.
        - After `timeout` seconds, the command and its children are killed. The result then has
          `timed_out` and the output so far. The sandbox and its earlier processes live on.
        - Output longer than `limit` bytes loses its middle, and the result has `cut`.
        - With `piped`, no output is lost when the command opens /dev/stderr anew, which would empty
          an output file. That costs a process, so the harness's own commands do without.
        - A command that fails is a result like any other. Only a failure of the sandbox itself
          raises an exception, which is `SandboxLost`.

        In a back end of your own, the harness enters the repository, activates the environment and
        cuts the output for you, and it runs one command at a time in each sandbox. So you may
        ignore `limit`. To bound your memory, drop the middle of a long output, but keep at least
        `limit` bytes at each end. You may ignore `piped` if output always goes to a pipe. You must
        honour `timeout` and `stdin`.
        """


type Opener = Callable[[Environment, SandboxConfig], AbstractAsyncContextManager[Sandbox]]


def owner(pid: int | None = None) -> str:
    """Return the label that marks what a process has started: its machine, id and start time."""
    pid = pid or os.getpid()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    machine = digest(socket.gethostname(), boot, os.readlink("/proc/self/ns/pid"))[:12]
    started = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    return f"{machine}-{pid}-{started}"


def is_abandoned(label: str) -> bool:
    """Return whether the label's process has ended. For another machine's, return False."""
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
