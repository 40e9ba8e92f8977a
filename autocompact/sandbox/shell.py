"""The harness's side of the attached shell, which runs the commands in a built-in sandbox.

The shell is attached.sh. It stays connected for the sandbox's whole life, so that a command costs
no call to a daemon.
"""

import asyncio
import math
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from autocompact.config import SandboxConfig
from autocompact.errors import InfrastructureError, SandboxLost
from autocompact.sandbox.base import REPOSITORY, Environment, Result, shell

# The script arrives on standard input, so that `pkill -f WORD` finds none of its words.
START = ["/bin/bash", "--norc", "-c", '[ "$_SHELL" ] || read -rd "" _SHELL; eval "$_SHELL"']
_SPOOL_BYTES = 256 << 20
_SCRIPT = Path(__file__).with_name("attached.sh").read_text()
GRACE_SECONDS = 120  # Past a command's timeout, silence means that the sandbox has stalled.
_THREAD_COUNTS = (
    "OMP_NUM_THREADS OPENBLAS_NUM_THREADS MKL_NUM_THREADS NUMEXPR_NUM_THREADS "
    "PYTEST_XDIST_AUTO_NUM_WORKERS"
).split()


class Channel(Protocol):
    """A two-way stream of bytes to an attached shell."""

    async def send(self, data: bytes) -> None:
        """Write to the shell's input."""

    async def receive(self) -> bytes:
        """Return the next bytes that the shell printed, or none once it has ended."""


def spool_bytes(config: SandboxConfig) -> int:
    """Return the room for the input and output of commands."""
    return min(_SPOOL_BYTES, config.memory_bytes // 4)


def shared_memory_bytes(config: SandboxConfig) -> int:
    """Return the size of /dev/shm under bubblewrap."""
    return config.memory_bytes // 8


def file_bytes(config: SandboxConfig) -> int:
    """Return the room for changed files, where these live in memory."""
    return config.memory_bytes - spool_bytes(config) - shared_memory_bytes(config)


def exports(environment: Environment, config: SandboxConfig) -> list[str]:
    """Return the variables that every command gets, as NAME=value words."""
    variables = environment.variables | dict.fromkeys(_THREAD_COUNTS, str(config.cpus))
    return [f"{name}={value}" for name, value in variables.items()]


class AttachedShell:
    """A sandbox that sends its commands to an attached shell.

    `limits` is a shell command that applies this back end's resource limits to each command.
    """

    def __init__(
        self, channel: Channel, environment: Environment, config: SandboxConfig, limits: str
    ) -> None:
        self._channel, self._token, self._commands = channel, secrets.token_hex(8), 0
        variables, kilobytes = exports(environment, config), config.memory_bytes >> 10
        enter = shell(t"export {variables}; cd {REPOSITORY} || cd /; ulimit -c 0 -f {kilobytes}; ")
        settings = shell(t"token={self._token} crowd={config.processes - 8} enter={enter + limits}")
        self._unsent = f"{settings}\n{_SCRIPT}\0"

    async def run(
        self, command: str, timeout: float, limit: int, stdin: bytes = b"", piped: bool = False
    ) -> Result:
        """Send the command to the shell, and wait for its reply."""
        if "\0" in command:
            raise InfrastructureError("a command cannot hold a NUL character")
        self._commands += 1
        marker, half, seconds = secrets.token_hex(16), limit // 2, math.ceil(timeout) - 1
        arguments = f"{self._commands} {len(stdin)} {seconds} {max(timeout - seconds, 1e-3):f}"
        request = (
            f"{self._unsent}\n{self._token} {marker} {arguments} {half} {piped:d}\n{command}\0"
        )
        self._unsent = ""
        try:
            async with asyncio.timeout(timeout + GRACE_SECONDS):
                answer = await self._exchange(request.encode() + stdin, marker.encode())
            output, _, last_line = answer.rpartition(b"\n")
            status, timed_out = map(int, last_line.split())
        except (OSError, ValueError) as error:
            raise SandboxLost(f"the sandbox stopped answering: {error!r}") from error
        return Result(output, status, bool(timed_out), cut=len(output) > 2 * half)

    async def _exchange(self, request: bytes, marker: bytes) -> bytes:
        """Send a request, and return what the shell prints before the marker."""
        answer, searched = bytearray(), 0
        with suppress(ConnectionError):  # If the shell has ended, its last output tells why.
            await self._channel.send(request)
        while (end := answer.find(marker, searched)) < 0:
            searched, chunk = max(0, len(answer) - len(marker)), b""
            with suppress(ConnectionError):
                chunk = await self._channel.receive()
            if not chunk or len(answer) > 2 * _SPOOL_BYTES:
                last_words = answer[-400:].decode(errors="replace") or "it was killed"
                raise SandboxLost(f"the sandbox ended: {last_words}")
            answer += chunk
        return bytes(answer[:end])
