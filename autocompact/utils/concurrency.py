"""Runs coroutines concurrently, and retries them after infrastructure errors."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from autocompact.errors import InfrastructureError


async def pause_before(retry: int) -> None:
    """Sleep before the retry with this number, with an exponential backoff of at most 30 s."""
    await asyncio.sleep(min(30, 0.25 * (2**retry - 1)))


async def retried[Item](work: Callable[[], Awaitable[Item]], retries: int) -> Item:
    """Return the result of `work`, retrying it after an `InfrastructureError`.

    This is for work that has no journal to resume from. The last attempt's error is raised.
    """
    for retry in range(retries):
        with suppress(InfrastructureError):
            return await work()
        await pause_before(retry + 1)
    return await work()


async def for_each[Item](
    items: Iterable[Item], work: Callable[[Item], Awaitable[object]], at_once: int
) -> None:
    """Await `work` for each item, with at most `at_once` of them running at a time.

    The first exception cancels the rest, and is raised without an `ExceptionGroup` around it.
    """
    queue = iter(items)

    async def worker() -> None:
        for item in queue:
            await work(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(at_once):
                group.create_task(worker())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
