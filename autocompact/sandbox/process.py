"""Sandboxes that run as a child process, as those of bubblewrap and Apptainer do."""

import asyncio
import os
import signal
import socket
import subprocess
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import cache
from pathlib import Path

from autocompact.config import SandboxConfig
from autocompact.errors import InfrastructureError
from autocompact.sandbox import network
from autocompact.sandbox.base import Environment, Sandbox, shell
from autocompact.sandbox.limits import process_group, some_cpus, watch
from autocompact.sandbox.shell import AttachedShell

_ENDING_SECONDS = 30
_VARIABLES = {"PATH": "/usr/local/bin:/usr/bin:/bin"}


class _Socket:
    """The channel to an attached shell, over one end of a socket pair."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self._end, self._loop = end, asyncio.get_running_loop()

    async def send(self, data: bytes) -> None:
        await self._loop.sock_sendall(self._end, data)

    async def receive(self) -> bytes:
        return await self._loop.sock_recv(self._end, 1 << 16)

    async def hang_up(self) -> None:
        """Let the shell end by itself, so that its parent reaps it and no orphan is left."""
        with suppress(OSError):
            self._end.shutdown(socket.SHUT_WR)
            async with asyncio.timeout(_ENDING_SECONDS):
                while await self.receive():
                    pass


@asynccontextmanager
async def open_process(
    arguments: list[str], environment: Environment, config: SandboxConfig
) -> AsyncIterator[Sandbox]:
    """Run the command that starts a sandbox, and attach to its shell.

    The sandbox ends when its socket closes, so it also ends when this process is killed.
    """
    if environment.network:
        arguments = [*network.LAUNCHER, *arguments]
    # Unlike a pipe, a socket cannot be reopened through /proc by the agent's commands.
    ours, theirs = socket.socketpair()
    async with process_group(config.processes) as group, AsyncExitStack() as closing:
        with ours:
            with theirs:
                process = _start(arguments, theirs.fileno(), group, config)
            channel = _Socket(ours)
            watchdog = asyncio.create_task(watch(process.pid, config, not environment.writable))
            limits = f"ulimit -d {config.memory_bytes >> 10} -u {config.processes}"
            try:
                sandbox = AttachedShell(channel, environment, config, limits)
                if environment.network:
                    if (said := await channel.receive()) != b"\n":
                        raise InfrastructureError(f"the sandbox did not start: {said!r}")
                    await closing.enter_async_context(network.connected(process.pid))
                    await channel.send(b"\n")
                    await network.resolve_names(sandbox)
                yield sandbox
            finally:
                watchdog.cancel()
                try:
                    await channel.hang_up()
                finally:
                    process.kill()
                    await asyncio.to_thread(process.wait)


def _default_signals() -> list[str]:
    """Return a command prefix that restores ignored signals, if any are ignored.

    `nohup` and `&` make a process ignore some, and a task's tests must not inherit that.
    """
    inherited = signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM
    return _resetter() if signal.SIG_IGN in map(signal.getsignal, inherited) else []


@cache
def _resetter() -> list[str]:
    command = ["env", "--default-signal"]  # This needs coreutils 8.31 or later.
    return [] if subprocess.run([*command, "true"], capture_output=True).returncode else command


def _start(
    arguments: list[str], channel: int, group: Path | None, config: SandboxConfig
) -> subprocess.Popen[bytes]:
    if os.geteuid() == 0:
        # Root owns the host's device nodes, and an owner needs no capability to change their modes.
        script = 'mount -o remount,bind,ro /dev && exec "$@"'
        join = shell(t"echo 0 >{group}/tasks && ") if group else ""
        arguments = ["unshare", "-Urm", "sh", "-c", join + script, "sh", *arguments]
    try:
        arguments = [*_default_signals(), *arguments]
        with some_cpus(config.cpus):
            return subprocess.Popen(
                arguments,
                stdin=channel,
                stdout=channel,
                stderr=channel,
                cwd="/",
                env=_VARIABLES,
                start_new_session=True,
            )
    except OSError as error:
        raise InfrastructureError(f"the sandbox did not start: {error}") from error
