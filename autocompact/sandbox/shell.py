"""The harness's side of the shell that stays attached to a sandbox, on every back end."""

import asyncio
import math
import secrets
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from autocompact.config import SandboxConfig
from autocompact.errors import InfrastructureError, SandboxLost
from autocompact.sandbox.base import BASELINE, REPOSITORY, Environment, Result, Sandbox, shell

# The script arrives on standard input, so that `pkill -f WORD` finds none of its words.
START = ["/bin/bash", "--norc", "-c", '[ "$_SHELL" ] || read -rd "" _SHELL; eval "$_SHELL"']
_SPOOL_BYTES = 256 << 20
_SCRIPT = Path(__file__).with_name("attached.sh").read_text()
_GRACE_SECONDS = 120  # Past a command's timeout, silence means that the sandbox has stalled.
_THREAD_COUNTS = (
    "OMP_NUM_THREADS OPENBLAS_NUM_THREADS MKL_NUM_THREADS NUMEXPR_NUM_THREADS "
    "PYTEST_XDIST_AUTO_NUM_WORKERS"
).split()


class Channel(Protocol):
    async def send(self, data: bytes) -> None: ...

    async def receive(self) -> bytes:
        """The next bytes that the shell printed, or none once it has ended."""


def spool_bytes(config: SandboxConfig) -> int:
    return min(_SPOOL_BYTES, config.memory_bytes // 4)


def shared_memory_bytes(config: SandboxConfig) -> int:
    return config.memory_bytes // 8


def file_bytes(config: SandboxConfig) -> int:
    """Return the room for changed files, where these live in memory."""
    return config.memory_bytes - spool_bytes(config) - shared_memory_bytes(config)


class AttachedShell:
    def __init__(
        self, channel: Channel, environment: Environment, config: SandboxConfig, limits: str
    ) -> None:
        """`limits` is a shell command that binds each command in this back end's own way."""
        self._channel, self._token, self._commands = channel, secrets.token_hex(8), 0
        variables = environment.variables | dict.fromkeys(_THREAD_COUNTS, str(config.cpus))
        exports = [f"{name}={value}" for name, value in variables.items()]
        kilobytes = config.memory_bytes >> 10
        enter = shell(t"export {exports}; cd {REPOSITORY} || cd /; ulimit -c 0 -f {kilobytes}; ")
        settings = shell(t"token={self._token} crowd={config.processes - 8} enter={enter + limits}")
        self._unsent = f"{settings}\n{_SCRIPT}\0"

    async def run(
        self, command: str, timeout: float, limit: int, stdin: bytes = b"", piped: bool = False
    ) -> Result:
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
            async with asyncio.timeout(timeout + _GRACE_SECONDS):
                answer = await self._exchange(request.encode() + stdin, marker.encode())
            output, _, last_line = answer.rpartition(b"\n")
            status, timed_out = map(int, last_line.split())
        except (OSError, ValueError) as error:
            raise SandboxLost(f"the sandbox stopped answering: {error!r}") from error
        return Result(output, status, bool(timed_out), cut=len(output) > 2 * half)

    async def _exchange(self, request: bytes, marker: bytes) -> bytes:
        answer, searched = bytearray(), 0
        with suppress(ConnectionError):  # If it has ended, its last words tell why.
            await self._channel.send(request)
        while (end := answer.find(marker, searched)) < 0:
            searched, piece = max(0, len(answer) - len(marker)), b""
            with suppress(ConnectionError):
                piece = await self._channel.receive()
            if not piece or len(answer) > 2 * _SPOOL_BYTES:
                last_words = answer[-400:].decode(errors="replace") or "it was killed"
                raise SandboxLost(f"the sandbox ended: {last_words}")
            answer += piece
        return bytes(answer[:end])


class RawSandbox:
    """Adds to a user's sandbox what the attached shell does for ours.

    Each command starts in the repository, in the task's activated environment, and its output is
    cut to the limit.
    """

    def __init__(self, sandbox: Sandbox, config: SandboxConfig) -> None:
        self._sandbox = sandbox
        threads = " ".join(f"{name}={config.cpus}" for name in _THREAD_COUNTS)
        self._enter = (
            f"{{ . {BASELINE}/activate; cd {REPOSITORY}; }} 2>/dev/null; export {threads}; "
        )

    async def run(
        self, command: str, timeout: float, limit: int, stdin: bytes = b"", piped: bool = False
    ) -> Result:
        result = await self._sandbox.run(self._enter + command, timeout, limit, stdin, piped)
        if len(output := result.output) <= limit:
            return result
        half = limit // 2
        return replace(result, output=output[: half + 1] + output[len(output) - half :], cut=True)
