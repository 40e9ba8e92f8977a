"""A bubblewrap sandbox with one attached shell, which starts a fresh one for each command."""

import asyncio
import os
import secrets
import shutil
import socket
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from autocompact.errors import InfrastructureError, UserError
from autocompact.sandbox.base import BASELINE, REPOSITORY, Environment, Result

_SYSTEM = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"]
_SYSTEM_SETTINGS = ["/etc/alternatives", "/etc/ld.so.cache", "/etc/mime.types", "/etc/protocols"]
_VARIABLES = {
    "PATH": "/usr/bin:/bin",
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    "PAGER": "cat",
    "OMP_NUM_THREADS": "1",
}
_SPOOL_BYTES = 256 << 20
_GRACE_SECONDS = 120  # Past a command's timeout, silence means that the sandbox has stalled.
_ATTACHED_SHELL = Path(__file__).with_name("attached.sh").read_text()
# Root owns the host's device nodes, and an owner needs no capability to change their modes.
_FREEZE_DEVICES = [
    "unshare",
    "-Urm",
    "sh",
    "-c",
    'mount -o remount,bind,ro /dev && exec "$@"',
    "sh",
]


def _arguments(environment: Environment, *more: str) -> list[str]:
    # As process 1 the attached shell cannot be killed from inside, and its end ends all the rest.
    words = "--unshare-all --unshare-user --uid 0 --gid 0 --cap-drop ALL --hostname sandbox"
    words += " --as-pid-1 --die-with-parent --new-session --proc /proc --remount-ro /proc"
    words += f" --dev /dev --dir /etc --tmpfs /tmp --size {_SPOOL_BYTES} --tmpfs /.spool"
    arguments = [*_FREEZE_DEVICES] if os.geteuid() == 0 else []
    arguments += [shutil.which("bwrap") or "bwrap", *words.split(), *more]
    for path in map(Path, _SYSTEM):
        if path.is_symlink():
            arguments += ["--symlink", str(path.readlink()), str(path)]
        else:
            arguments += ["--ro-bind-try", str(path), str(path)]
    for name in (*_SYSTEM_SETTINGS, *map(str, environment.read_only)):
        arguments += ["--ro-bind-try", name, name]
    for link, target in environment.links.items():
        arguments += ["--symlink", target, link]
    if tree := environment.tree:
        arguments += ["--overlay-src", str(tree), "--tmp-overlay", REPOSITORY]
        arguments += ["--overlay-src", str(tree / ".git"), "--tmp-overlay", BASELINE]
    else:
        arguments += ["--tmpfs", REPOSITORY, "--tmpfs", BASELINE]
    return [*arguments, "--chdir", REPOSITORY, "/bin/bash", "--norc", "-c", _ATTACHED_SHELL]


def check_bubblewrap(overlay: bool) -> None:
    if not shutil.which("bwrap"):
        raise UserError("bubblewrap is not installed: `apt-get install bubblewrap` installs it")
    more = ["--overlay-src", "/usr", "--tmp-overlay", "/overlay"] if overlay else []
    arguments = _arguments(Environment(), *more)
    trial = subprocess.run(arguments, input="", capture_output=True, text=True, env=_VARIABLES)
    if trial.returncode:
        needs = f"user namespaces, and version {0.11 if overlay else 0.7} or later"
        raise UserError(f"bubblewrap does not work here (it needs {needs}): {trial.stderr}")


@asynccontextmanager
async def open_bubblewrap(environment: Environment) -> AsyncIterator["Bubblewrap"]:
    """Nothing is kept on the host, so a kill of this process leaves nothing to clean up."""
    # Unlike a pipe, a socket cannot be reopened through /proc by the agent's commands.
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            try:
                process = subprocess.Popen(
                    _arguments(environment),
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=theirs.fileno(),
                    env=_VARIABLES | environment.variables,
                    start_new_session=True,
                )
            except OSError as error:
                raise InfrastructureError(f"the sandbox did not start: {error}") from error
        writer = None
        try:
            reader, writer = await asyncio.open_connection(sock=ours, limit=2 * _SPOOL_BYTES)
            yield Bubblewrap(reader, writer)
            # Let the shell end by itself, so that bubblewrap reaps it and no orphan is left.
            with suppress(OSError, TimeoutError):
                writer.write_eof()
                await asyncio.wait_for(reader.read(), _GRACE_SECONDS)
        finally:
            process.kill()
            if writer:
                writer.transport.abort()
            await asyncio.to_thread(process.wait)


class Bubblewrap:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._commands = 0

    async def run(self, command: str, timeout: float, limit: int, stdin: bytes = b"") -> Result:
        self._commands += 1
        marker, half = secrets.token_hex(16), limit // 2
        if "\0" in command:
            raise InfrastructureError("a command cannot hold a NUL character")
        request = f"{self._commands} {len(stdin)} {timeout:f} {half} {marker}\n{command}\0"
        try:
            async with asyncio.timeout(timeout + _GRACE_SECONDS):
                self._writer.write(request.encode() + stdin)
                output = (await self._reader.readuntil(marker.encode()))[: -len(marker)]
                status, microseconds = map(int, (await self._reader.readline()).split())
        except asyncio.IncompleteReadError as error:
            last_words = error.partial[-300:].decode(errors="replace")
            raise InfrastructureError(f"the sandbox ended: {last_words}") from error
        except (OSError, ValueError, asyncio.LimitOverrunError) as error:
            raise InfrastructureError(f"the sandbox stopped answering: {error!r}") from error
        timed_out = status == 137 and microseconds >= timeout * 1e6
        return Result(output, status, timed_out, cut=len(output) > 2 * half)
