"""The bubblewrap back end. Changes live in memory, so nothing is left to clean up."""

import shutil
from contextlib import AbstractAsyncContextManager
from functools import cache
from pathlib import Path

from autocompact.config import SandboxConfig
from autocompact.errors import UserError
from autocompact.sandbox.base import SPOOL, Environment, Sandbox
from autocompact.sandbox.process import open_process
from autocompact.sandbox.shell import START, spool_bytes

_ISOLATION = (
    "--unshare-all --unshare-user --uid 0 --gid 0 --cap-drop ALL --hostname sandbox --as-pid-1 "
    "--die-with-parent --new-session --proc /proc --remount-ro /proc --dev /dev --chdir /"
).split()


def open_bubblewrap(
    environment: Environment, config: SandboxConfig
) -> AbstractAsyncContextManager[Sandbox]:
    arguments = [_program(), *_root(environment), *_ISOLATION]
    arguments += ["--size", str(spool_bytes(config)), "--tmpfs", SPOOL]
    for path in map(str, environment.read_only):
        arguments += ["--ro-bind", path, path]
    return open_process([*arguments, *START], environment, config)


@cache
def _program() -> str:
    if not (program := shutil.which("bwrap")):
        raise UserError("bubblewrap is not installed: `apt-get install bubblewrap` installs it")
    return program


def _root(environment: Environment) -> list[str]:
    if environment.bare:
        return _copy_of(Path(environment.root))  # No overlay, which needs version 0.11.
    if environment.writable:
        return ["--bind", environment.root, "/"]
    return ["--overlay-src", environment.root, "--tmp-overlay", "/"]


@cache
def _copy_of(root: Path) -> list[str]:
    arguments = []
    for path in sorted(root.iterdir()):
        kind = ["--symlink", str(path.readlink())] if path.is_symlink() else ["--dir"]
        arguments += [*kind, f"/{path.name}"]
    return arguments
