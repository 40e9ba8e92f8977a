"""A back end as the user of a hosted service would write it, on public names alone.

The service can start a container from an image, exec a command in it, and delete it. Here the
Docker command line plays that part, on the daemon that DOCKER_HOST names.
"""

import asyncio
import os
import secrets
import time
from asyncio.subprocess import PIPE, STDOUT
from contextlib import asynccontextmanager, suppress

from autocompact import InfrastructureError, Result, SandboxBackend, SandboxLost

DEFAULT_IMAGE = "team/debian"
# It runs the command $1 for at most $2 seconds, and then prints the marker $3 and the exit code.
# `sed` stops at the marker, so a background process does not delay the reply. `cat` then discards
# what such a process prints, which would otherwise kill it.
WRAPPER = r"""
exec 2>/dev/null
{ timeout -s KILL "$2" bash -c "$1" 2>&1; printf '\n%s %s\n' "$3" $?; } |
  { LC_ALL=C sed "/^$3/q"; cat <&0 >/dev/null & }
"""


async def service(*arguments, stdin=b"", keep=4096):
    """Call the service, and return its exit code and `keep` bytes of each end of its output."""
    command = ["docker", "--host", os.environ["DOCKER_HOST"], *map(str, arguments)]
    process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=STDOUT)
    output = bytearray()
    try:
        process.stdin.write(stdin)
        process.stdin.close()
        while chunk := await process.stdout.read(1 << 20):
            output += chunk
            del output[keep:-keep]
        return await process.wait(), bytes(output)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


class ExecSandbox:
    wrapper = WRAPPER

    def __init__(self, name):
        self.name = name

    async def run(self, command, timeout, limit, stdin=b"", piped=False):
        marker, began = secrets.token_hex(16), time.monotonic()
        words = ["bash", "-c", self.wrapper, "bash", command, timeout, marker]
        status, said = await service("exec", "-i", self.name, *words, stdin=stdin, keep=limit + 99)
        output, has_ended, code = said.rpartition(f"\n{marker} ".encode())
        if has_ended:
            return Result(
                output, int(code), int(code) == 137 and time.monotonic() - began > timeout
            )
        if status in (0, 137, 143):  # The command has killed the wrapper.
            return Result(said, 137)
        raise SandboxLost(f"exec failed: {said[-400:]}")


class ExecBackend(SandboxBackend):
    sandbox = ExecSandbox

    def options(self, environment, limits):
        network = "bridge" if environment.network else "none"
        return ["--network", network, "--memory", limits.memory_bytes, "--user", "0"]

    @asynccontextmanager
    async def open(self, environment, limits):
        image, name = environment.root or DEFAULT_IMAGE, f"hosted-{secrets.token_hex(8)}"
        options = ["--detach", "--pull=never", "--name", name, *self.options(environment, limits)]
        starting = asyncio.create_task(service("run", *options, image, "sleep", "infinity"))
        try:
            status, said = await asyncio.shield(starting)
            if status:
                raise InfrastructureError(f"the container did not start: {said[-400:]}")
            yield self.sandbox(name)
        finally:
            await starting  # After a cancellation, the deletion must not overtake the start.
            await service("rm", "--force", name)
