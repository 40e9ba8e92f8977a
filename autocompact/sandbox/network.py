"""A network for bubblewrap and Apptainer, through slirp4netns, without the host's loopback."""

import asyncio
import os
import re
import shutil
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from autocompact.errors import InfrastructureError, UserError
from autocompact.sandbox.base import Sandbox, shell

# The launcher prints a line once it has a network namespace, and waits until that is connected.
LAUNCHER = ["unshare", "-Urn", "sh", "-c", 'echo; read -r _ && exec "$@"', "sh"]
_OPTIONS = ["--configure", "--disable-host-loopback", "--mtu=65520"]
RESOLVER = "10.0.2.3"  # slirp4netns answers DNS queries at this address.


def find_slirp4netns() -> str:
    """Return the path of slirp4netns, or raise `UserError` if it is not installed."""
    if not (program := shutil.which("slirp4netns")):
        raise UserError(
            "a sandbox with a network needs slirp4netns: `apt-get install slirp4netns` installs it"
        )
    return program


@asynccontextmanager
async def connected(launcher: int) -> AsyncIterator[None]:
    """Connect the launcher's network namespace until the block or this process ends."""
    wait, ready = os.pipe()
    command = [
        find_slirp4netns(),
        *_OPTIONS,
        f"--ready-fd={ready}",
        "--exit-fd=0",
        str(launcher),
        "tap0",
    ]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        pass_fds=[ready],
        env={},
        start_new_session=True,
    ) as router:
        os.close(ready)
        try:
            with open(wait, "rb", buffering=0) as signal:
                if not await asyncio.to_thread(signal.read, 1):
                    said = router.communicate()[1].decode(errors="replace")
                    raise InfrastructureError(f"slirp4netns did not start: {said[-400:]}")
            yield
        finally:
            router.kill()


async def resolve_names(sandbox: Sandbox) -> None:
    """Set up the sandbox's resolver and /etc/hosts, so that it finds what the host finds."""
    hosts = Path("/etc/hosts").read_text(errors="replace")
    others = re.findall(r"^(?!127\.)\d+\.[^#\n]*", hosts, re.MULTILINE)
    script = shell(
        t"rm -f /etc/resolv.conf; echo nameserver {RESOLVER} >/etc/resolv.conf; "
        t"printf '%s\\n' {others} >>/etc/hosts"
    )
    (await sandbox.run(script, 60, 1000)).expect("setting up the network")
