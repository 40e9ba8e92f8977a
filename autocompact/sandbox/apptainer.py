"""The Apptainer back end, for clusters that offer nothing else. Changes live in memory."""

import os
import shutil
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from autocompact.config import SandboxConfig
from autocompact.errors import UserError
from autocompact.sandbox.base import Environment, Sandbox
from autocompact.sandbox.process import open_process
from autocompact.sandbox.shell import START

_ISOLATION = (
    "--containall --no-init --no-eval --no-privs --no-mount home,cwd,tmp,sys,hostfs,bind-paths "
    "--net --network none --dns 127.0.0.1 --hostname sandbox --cwd /"
).split()
# These obey the host's root user, whatever capabilities it has given up.
_KERNEL_CONTROLS = ["/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/fs"]


def open_apptainer(
    environment: Environment, config: SandboxConfig
) -> AbstractAsyncContextManager[Sandbox]:
    if not (program := shutil.which("apptainer")):
        raise UserError("apptainer is not on PATH: load its module, or install it from conda-forge")
    changes = "--writable" if environment.writable else "--writable-tmpfs"
    arguments = [program, "--silent", "exec", *_ISOLATION, changes]
    controls = filter(Path.exists, map(Path, _KERNEL_CONTROLS if os.geteuid() == 0 else []))
    for path in (*environment.read_only, *controls):
        arguments += ["--bind", f"{path}:{path}:ro"]
    return open_process([*arguments, environment.root, "env", "-i", *START], environment, config)
