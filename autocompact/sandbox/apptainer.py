"""The Apptainer back end, for clusters that offer nothing else. Changed files live in memory."""

import os
import shutil
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from autocompact.config import SandboxConfig
from autocompact.errors import UserError
from autocompact.sandbox.base import SPOOL, Environment, Sandbox
from autocompact.sandbox.network import RESOLVER
from autocompact.sandbox.process import open_process
from autocompact.sandbox.shell import START, file_bytes, spool_bytes
from autocompact.utils.cache import cache_folder

_ISOLATION = (
    "--containall --no-init --no-eval --no-privs --no-mount home,cwd,tmp,sys,hostfs,bind-paths "
    "--hostname sandbox --cwd /"
).split()
_NO_NETWORK = "--net --network none --dns 127.0.0.1".split()
# The host's root user can write to these even without capabilities, so they are made read-only.
_KERNEL_CONTROLS = ["/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/fs"]
# We mount our own overlay, because Apptainer's --writable-tmpfs holds only 64 MiB for an ordinary
# user and cannot remove the image's folders. The mounts end with their namespace.
_OVERLAY = """
mount -t tmpfs -o "size=$4" changes "$2"; cd "$2"; mkdir upper work root spool shm
mount -t overlay changes -o "userxattr,lowerdir=$1,upperdir=upper,workdir=work" root
mount -t tmpfs -o "size=$3" spool spool
shift 4; exec "$@"
"""


def open_apptainer(
    environment: Environment, config: SandboxConfig
) -> AbstractAsyncContextManager[Sandbox]:
    """Open a sandbox on the environment's root folder with Apptainer."""
    if not (program := shutil.which("apptainer")):
        raise UserError("apptainer is not on PATH: load its module, or install it from conda-forge")
    arguments = [program, "--silent", "exec", "--writable", *_ISOLATION]
    arguments += ["--dns", RESOLVER] if environment.network else _NO_NETWORK
    controls = filter(Path.exists, map(Path, _KERNEL_CONTROLS if os.geteuid() == 0 else []))
    for path in (*environment.read_only, *controls):
        arguments += ["--bind", f"{path}:{path}:ro"]
    root, launcher = environment.root, ["unshare", "-Urm"]
    if not environment.writable:
        place = cache_folder("mount")
        sizes = str(spool_bytes(config)), str(file_bytes(config))
        launcher += ["sh", "-ec", _OVERLAY, "sh", root, str(place), *sizes]
        arguments += ["--bind", f"{place}/spool:{SPOOL},{place}/shm:/dev/shm"]
        root = str(place / "root")
    return open_process([*launcher, *arguments, root, "env", "-i", *START], environment, config)
