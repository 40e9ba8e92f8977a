"""The bubblewrap back end. Changed files live in memory, so nothing is left to clean up."""

import shutil
from contextlib import AbstractAsyncContextManager
from functools import cache
from pathlib import Path

from autocompact.config import SandboxConfig
from autocompact.errors import UserError
from autocompact.sandbox.base import SPOOL, Environment, Sandbox
from autocompact.sandbox.process import open_process
from autocompact.sandbox.shell import START, file_bytes, shared_memory_bytes, spool_bytes
from autocompact.utils.cache import cache_folder

_ISOLATION = (
    "--unshare-all --unshare-user --uid 0 --gid 0 --cap-drop ALL --hostname sandbox --as-pid-1 "
    "--die-with-parent --new-session --proc /proc --remount-ro /proc --dev /dev --chdir /"
).split()
# We mount our own tmpfs, because bubblewrap's --tmp-overlay cannot be limited in size. The mount
# ends with its namespace.
_CHANGES = (
    'mount -t tmpfs -o "size=$2" changes "$1"; mkdir "$1/upper" "$1/work"; shift 2; exec "$@"'
)


def open_bubblewrap(
    environment: Environment, config: SandboxConfig
) -> AbstractAsyncContextManager[Sandbox]:
    """Open a sandbox on the environment's root folder with bubblewrap."""
    arguments = [*_with_root(environment, str(file_bytes(config))), *_ISOLATION]
    arguments += ["--size", str(shared_memory_bytes(config)), "--tmpfs", "/dev/shm"]
    arguments += ["--remount-ro", "/dev", *["--share-net"] * environment.network]
    arguments += ["--size", str(spool_bytes(config)), "--tmpfs", SPOOL]
    for path in map(str, environment.read_only):
        arguments += ["--ro-bind", path, path]
    for path in map(str, environment.read_write):
        arguments += ["--bind", path, path]
    return open_process([*arguments, *START], environment, config)


@cache
def _program() -> str:
    if not (program := shutil.which("bwrap")):
        raise UserError("bubblewrap is not installed: `apt-get install bubblewrap` installs it")
    return program


def _with_root(environment: Environment, size: str) -> list[str]:
    """Return the command's start, up to the options that make the root folder."""
    if environment.bare:  # A bare root needs no overlay, so it also works before version 0.11.
        return [_program(), "--size", size, "--tmpfs", "/", *_copy_of(Path(environment.root))]
    if environment.writable:
        return [_program(), "--bind", environment.root, "/"]
    place = str(cache_folder("mount"))
    overlay = ["--overlay-src", environment.root, "--overlay", f"{place}/upper", f"{place}/work"]
    return ["unshare", "-Urm", "sh", "-ec", _CHANGES, "sh", place, size, _program(), *overlay, "/"]


@cache
def _copy_of(root: Path) -> list[str]:
    """Return the options that recreate a bare root's links and empty folders."""
    arguments = []
    for path in sorted(root.iterdir()):
        kind = ["--symlink", str(path.readlink())] if path.is_symlink() else ["--dir"]
        arguments += [*kind, f"/{path.name}"]
    return arguments
