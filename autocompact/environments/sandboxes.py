"""The one way from a task to its sandbox, on whichever back end."""

import asyncio
import os
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import Protocol, cast

from autocompact.config import Config
from autocompact.environments.docker_store import DockerStore
from autocompact.environments.folder_store import FolderStore
from autocompact.environments.host import HostParts, host_parts
from autocompact.environments.snapshots import Snapshots
from autocompact.environments.workspace import RECORD_BASE, Workspace
from autocompact.errors import InfrastructureError, UserError
from autocompact.hashing import digest
from autocompact.quoting import shell
from autocompact.sandbox.apptainer import open_apptainer
from autocompact.sandbox.base import REPOSITORY, Environment, Opener
from autocompact.sandbox.bubblewrap import open_bubblewrap
from autocompact.sandbox.docker import Container, open_docker
from autocompact.sandbox.limits import wait_for_memory
from autocompact.sandbox.network import find_slirp4netns
from autocompact.tasks.task import CORPUS, Checkout, Image, InlineFiles, Repository, Task, image_of

_OPENERS: dict[str, Opener] = {
    "docker": open_docker,
    "bubblewrap": open_bubblewrap,
    "apptainer": open_apptainer,
}
_NEEDS = {
    "bubblewrap": "user namespaces, and for real repositories version 0.11 or later",
    "apptainer": "user namespaces",
}


class Store(Protocol):
    """Makes environments for one back end, and keeps them."""

    def check_disk(self, images: Collection[Image]) -> None: ...

    def image(self, image: Image) -> Environment: ...

    def build(self, checkout: Checkout) -> Environment: ...

    def host(self, parts: HostParts) -> Environment: ...


class Sandboxes:
    def __init__(self, config: Config) -> None:
        self._limits, self._images = config.sandbox, config.images
        self._needs_network = config.grades_with_network
        self._stores: dict[str, Store] = {}
        self._ready: dict[str, Environment] = {}
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._snapshots = Snapshots()
        self._preparing = asyncio.Semaphore(config.images.parallel)
        # Hundreds of starts at once would take the CPUs from the episodes that are under way.
        self._starting = asyncio.Semaphore(4 * len(os.sched_getaffinity(0)))

    def backend(self, task: Task) -> str:
        if self._limits.backend != "auto":
            return self._limits.backend
        return "docker" if image_of(task.repository) else "bubblewrap"

    def check(self, tasks: Iterable[Task]) -> None:
        """Refuses a back end that does not work here, and a disk that is too small."""
        by_backend = defaultdict(list)
        for task in tasks:
            by_backend[self.backend(task)].append(task.repository)
        for backend, repositories in by_backend.items():
            images = {digest(image): image for image in map(image_of, repositories) if image}
            self._store(backend).check_disk(images.values())
            if backend in _NEEDS:
                if self._needs_network:
                    find_slirp4netns()
                bare = all(isinstance(each, InlineFiles) for each in repositories)
                asyncio.run(self._try(backend, bare))

    async def _try(self, backend: str, bare: bool) -> None:
        environment = self._store(backend).host(host_parts(InlineFiles({})))
        environment = Environment(environment.root, read_only=environment.read_only, bare=bare)
        try:
            async with _OPENERS[backend](environment, self._limits) as sandbox:
                (await sandbox.run("true", 60, 1000)).expect("a trial")
        except InfrastructureError as error:
            cause = f"(it needs {_NEEDS[backend]}): {error}"
            raise UserError(f"{backend} does not work here {cause}") from error

    def prepare(self, task: Task) -> Environment:
        """Pulls or builds what is missing, which may take hours."""
        key = _key(task.repository)
        with self._locks[key]:
            if key not in self._ready:
                self._ready[key] = _make(self._store(self.backend(task)), task.repository)
        return self._ready[key]

    async def environment(self, task: Task) -> Environment:
        if ready := self._ready.get(_key(task.repository)):
            return ready
        async with self._preparing:
            return await asyncio.to_thread(self.prepare, task)

    @asynccontextmanager
    async def open(self, task: Task, network: bool = False) -> AsyncIterator[Workspace]:
        """A fresh sandbox with the task's files, and nothing of its tests or solution."""
        environment = replace(await self.environment(task), network=network)
        backend = self.backend(task)
        async with AsyncExitStack() as closing:
            async with self._starting:
                await wait_for_memory(self._limits.memory_bytes)
                opening = _OPENERS[backend](environment, self._limits)
                sandbox = await closing.enter_async_context(opening)
                workspace = Workspace(sandbox, shares_disk=backend == "docker")
                await _fill(workspace, task.repository)
            yield workspace

    @asynccontextmanager
    async def open_built(
        self, task: Task, key: str, build: Callable[[Workspace], Awaitable[None]]
    ) -> AsyncIterator[Workspace]:
        """A fresh sandbox after `build`. On Docker, those of one key may share a snapshot."""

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

    def _store(self, backend: str) -> Store:
        if backend not in self._stores:
            self._stores[backend] = (
                DockerStore(self._images)
                if backend == "docker"
                else FolderStore(self._images, _OPENERS[backend])
            )
        return self._stores[backend]


async def _fill(workspace: Workspace, repository: Repository) -> None:
    if isinstance(repository, InlineFiles):
        files = {f"{REPOSITORY}/{path}": text.encode() for path, text in repository.files.items()}
        await workspace.write(files, then=_link(repository.corpus) + RECORD_BASE)


def _key(repository: Repository) -> str:
    if isinstance(repository, InlineFiles):
        return f"inline {repository.corpus} {repository.libraries}"
    return digest(repository)


def _link(corpus: str | None) -> str:
    return shell(t"ln -s {corpus} {CORPUS} || exit\n") if corpus else ""


def _make(store: Store, repository: Repository) -> Environment:
    if isinstance(repository, Image):
        return store.image(repository)
    if isinstance(repository, Checkout) and repository.image:
        return store.build(repository)
    return store.host(host_parts(repository))
