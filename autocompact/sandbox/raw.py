"""Adapts the sandboxes of a user's back end, so that they behave as the built-in ones do."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import (
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from dataclasses import replace

from autocompact.config import SandboxConfig
from autocompact.errors import InfrastructureError, SandboxLost, UserError
from autocompact.sandbox.base import (
    BASELINE,
    REPOSITORY,
    Environment,
    Opener,
    Result,
    Sandbox,
    shell,
)
from autocompact.sandbox.shell import GRACE_SECONDS, exports

log = logging.getLogger(__name__)

_KILLED = 137


class RawSandbox:
    """Adds to a user's sandbox what the attached shell does for a built-in one."""

    def __init__(self, sandbox: Sandbox, environment: Environment, config: SandboxConfig) -> None:
        self._sandbox = sandbox
        self._enter = shell(
            t"{{ . {BASELINE}/activate; export {exports(environment, config)}; "
            t"cd {REPOSITORY} || cd /; }} 2>/dev/null; "
        )

    async def run(
        self, command: str, timeout: float, limit: int, stdin: bytes = b"", piped: bool = False
    ) -> Result:
        """Run the command in the repository and its activated environment, and cut its output."""
        # The command gets a shell of its own, so that a syntax error quotes none of our code.
        script = self._enter + shell(t"exec /bin/bash --norc -c {command}")
        with _raising(SandboxLost, "the sandbox stopped answering"):
            async with asyncio.timeout(timeout + GRACE_SECONDS):
                result = await self._sandbox.run(script, timeout, limit, stdin, piped)
        if not (isinstance(result, Result) and isinstance(result.output, bytes)):
            raise UserError(
                f"sandbox.backend: `run` must return a Result with bytes, not {result!r:.200}"
            )
        if result.timed_out:  # The harness tells that its own commands failed by the exit code.
            result = replace(result, exit_code=_KILLED)
        if len(output := result.output) <= limit:
            return result
        half = limit // 2
        return replace(result, output=output[: half + 1] + output[len(output) - half :], cut=True)


@asynccontextmanager
async def open_raw(
    opener: Opener, environment: Environment, config: SandboxConfig
) -> AsyncIterator[Sandbox]:
    """Open a sandbox with a user's back end, and adapt it."""
    closing = AsyncExitStack()
    with _raising(InfrastructureError, "the sandbox did not start"):
        sandbox = await closing.enter_async_context(opener(environment, config))
    try:
        yield RawSandbox(sandbox, environment, config)
    finally:
        try:
            await closing.aclose()
        except Exception as error:  # The work that was done in the sandbox is still good.
            log.warning("a sandbox could not be closed, and may still be running: %r", error)


@contextmanager
def _raising(kind: type[InfrastructureError], what: str) -> Iterator[None]:
    """Turn a service's own exceptions into `kind`, so that the episode is retried."""
    try:
        yield
    except InfrastructureError, UserError:
        raise
    except Exception as error:
        raise kind(f"{what}: {error!r}") from error
