"""Runs a task's set-up and its packages' build scripts, in a sandbox that has a network."""

import asyncio
import os
from dataclasses import replace

from autocompact.config import SandboxConfig
from autocompact.environments.package_settings import package_settings, paths_to_mount
from autocompact.errors import Unavailable, UserError
from autocompact.sandbox.base import Environment, Result
from autocompact.sandbox.bubblewrap import open_bubblewrap
from autocompact.sandbox.limits import host_memory
from autocompact.utils.cache import without_passwords

_SECONDS = 6 * 3600


def build(what: str, script: str, environment: Environment) -> None:
    """Run the script. It can change nothing on the host but the environment's `read_write`."""
    settings = package_settings()
    environment = replace(
        environment,
        read_only=(*environment.read_only, *paths_to_mount(settings)),
        variables=environment.variables | settings,
        network=True,
    )
    limits = SandboxConfig(cpus=len(os.sched_getaffinity(0)), memory_gb=host_memory() / 2**31)

    async def run() -> Result:
        async with open_bubblewrap(environment, limits) as sandbox:
            return await sandbox.run(script, _SECONDS, 4000, piped=True)

    if (result := asyncio.run(run())).exit_code:
        kind = UserError if "no space left" in result.text.lower() else Unavailable
        raise kind(f"{what} failed: {without_passwords(result.text)[-600:]}")
