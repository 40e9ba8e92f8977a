"""Docker images of sandboxes in mid-episode. Each lasts for as long as some fork uses it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from autocompact.sandbox.docker import remove_snapshot, snapshot_name


@dataclass
class _Snapshot:
    image: str = field(default_factory=snapshot_name)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    is_made: bool | None = None  # None until it has been tried.
    users: int = 0


class Snapshots:
    def __init__(self) -> None:
        self._held: dict[str, _Snapshot] = {}

    @asynccontextmanager
    async def hold(
        self, key: str, make: Callable[[str], Awaitable[bool]]
    ) -> AsyncIterator[str | None]:
        """The image for `key`. Its first user calls `make` with its name, which may decline."""
        snapshot = self._held[key] = self._held.get(key) or _Snapshot()
        snapshot.users += 1
        try:
            async with snapshot.lock:
                if snapshot.is_made is None:
                    snapshot.is_made = await make(snapshot.image)
            yield snapshot.image if snapshot.is_made else None
        finally:
            snapshot.users -= 1
            if not snapshot.users:
                del self._held[key]
                await asyncio.shield(asyncio.to_thread(remove_snapshot, snapshot.image))
