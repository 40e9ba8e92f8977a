"""Opens a task's sandbox on whichever back end the settings choose."""

import asyncio
import os
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import cast

from autocompact.config import RolloutConfig
from autocompact.environments.backends import BuiltInBackend, SandboxBackend, load_backend
from autocompact.environments.sanitize import sanitize
from autocompact.environments.workspace import RECORD_BASE, SECONDS, Workspace
from autocompact.errors import BrokenTask, Unavailable
from autocompact.sandbox.base import REPOSITORY, SPOOL, Environment, Sandbox, shell
from autocompact.sandbox.docker import Container, open_docker, remove_snapshot, snapshot_name
from autocompact.sandbox.limits import wait_for_memory
from autocompact.sandbox.raw import open_raw
from autocompact.tasks.task import CORPUS, Image, InlineFiles, Repository, Task, image_of
from autocompact.utils.hashing import digest


class Sandboxes:
    """Prepares each task's environment once, and opens sandboxes from it."""

    def __init__(self, config: RolloutConfig) -> None:
        self._limits, self._images = config.sandbox, config.images
        self._backends: dict[str, SandboxBackend] = {}
        self._ready: dict[str, Environment] = {}
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._snapshots = Snapshots()
        self._preparing = asyncio.Semaphore(config.images.parallel)
        # Hundreds of starts at once would take the CPUs from the episodes that are under way.
        self._starting = asyncio.Semaphore(4 * len(os.sched_getaffinity(0)))

    def backend(self, task: Task) -> str:
        """Return the name of the back end that runs this task."""
        if self._limits.backend != "auto":
            return self._limits.backend
        return "docker" if image_of(task.repository) else "bubblewrap"

    def check(self, tasks: Iterable[Task], network: bool = False) -> None:
        """Raise `UserError` if a back end does not work here, or the disk is too small."""
        by_backend = defaultdict(list)
        for task in tasks:
            by_backend[self.backend(task)].append(task.repository)
        for name, repositories in by_backend.items():
            self._backend(name).check(repositories, self._limits, network)

    def prepare(self, task: Task) -> Environment:
        """Return the task's environment. Pulling or building what is missing may take hours."""
        key = _key(task.repository)
        with self._locks[key]:
            if key not in self._ready:
                self._ready[key] = self._backend(self.backend(task)).prepare(task.repository)
        return self._ready[key]

    async def environment(self, task: Task) -> Environment:
        """Do what `prepare` does, without blocking the event loop."""
        if ready := self._ready.get(_key(task.repository)):
            return ready
        async with self._preparing:
            return await asyncio.to_thread(self.prepare, task)

    @asynccontextmanager
    async def open(self, task: Task, network: bool = False) -> AsyncIterator[Workspace]:
        """Open a fresh sandbox with the task's files, and nothing of its tests or solution."""
        environment = replace(await self.environment(task), network=network)
        backend = self._backend(name := self.backend(task))
        if not isinstance(backend, BuiltInBackend):
            # It runs elsewhere, so this machine's load is no reason to wait.
            async with open_raw(backend.open, environment, self._limits) as sandbox:
                yield await _set_up(sandbox, task.repository)
            return
        async with AsyncExitStack() as closing:
            async with self._starting:
                await wait_for_memory(self._limits.memory_bytes)
                sandbox = await closing.enter_async_context(backend.open(environment, self._limits))
                workspace = Workspace(sandbox, shares_disk=name == "docker")
                if isinstance(files := task.repository, InlineFiles):
                    await workspace.write(_placed(files), _link(files.corpus) + RECORD_BASE)
            yield workspace

    @asynccontextmanager
    async def open_built(
        self, task: Task, key: str, build: Callable[[Workspace], Awaitable[None]]
    ) -> AsyncIterator[Workspace]:
        """Open a fresh sandbox in which `build` has run.

        On Docker, callers with the same `key` share one snapshot, so that `build` runs only once.
        """

        async def make(image: str) -> bool:
            async with self.open(task) as workspace:
                await build(workspace)
                await workspace.patch()
                if workspace.is_still:  # A snapshot would not hold a running process.
                    await cast(Container, workspace.sandbox).save(image)
                return workspace.is_still

        if self.backend(task) == "docker":
            environment = await self.environment(task)
            async with self._snapshots.hold(key, make) as image:
                if image:
                    async with open_docker(replace(environment, root=image), self._limits) as saved:
                        yield Workspace(saved, shares_disk=True)
                    return
        async with self.open(task) as workspace:
            await build(workspace)
            yield workspace

    def _backend(self, name: str) -> SandboxBackend:
        if name not in self._backends:
            self._backends[name] = load_backend(name, self._images)
        return self._backends[name]


def _key(repository: Repository) -> str:
    """Return a key that is equal for repositories with the same environment."""
    if isinstance(repository, InlineFiles):
        return f"inline {repository.corpus} {repository.libraries}"
    return digest(repository)


def _link(corpus: str | None) -> str:
    return shell(t"ln -s {corpus} {CORPUS} || exit\n") if corpus else ""


def _placed(repository: InlineFiles) -> dict[str, bytes]:
    return {f"{REPOSITORY}/{path}": text.encode() for path, text in repository.files.items()}


async def _set_up(sandbox: Sandbox, repository: Repository) -> Workspace:
    """Do in a user's sandbox what the built-in back ends do once, to the environment."""
    workspace = Workspace(sandbox, counts_processes=False)
    if isinstance(repository, InlineFiles):
        await workspace.write(_placed(repository), then=f"mkdir -p {REPOSITORY}")
    (await sandbox.run(f"mkdir -p {SPOOL}", SECONDS, 4096)).expect("making a folder as root")
    try:
        await sanitize(sandbox, repository.exports if isinstance(repository, Image) else ())
    except Unavailable as error:  # One task's faulty image must not stop a job that is under way.
        raise BrokenTask(str(error)) from error
    return workspace


@dataclass
class _Snapshot:
    image: str = field(default_factory=snapshot_name)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    is_made: bool | None = None  # None until it has been tried.
    users: int = 0


class Snapshots:
    """Images of containers that several sandboxes start from. Each lasts while it is in use."""

    def __init__(self) -> None:
        self._held: dict[str, _Snapshot] = {}

    @asynccontextmanager
    async def hold(
        self, key: str, make: Callable[[str], Awaitable[bool]]
    ) -> AsyncIterator[str | None]:
        """Give the name of the image for `key`, or None if it could not be made.

        The first caller runs `make`, which gets the name and returns whether it saved the image.
        """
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
