"""The base class of sandbox back ends, and the three built-in ones."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from autocompact.config import ImagesConfig, SandboxConfig
from autocompact.environments.docker_store import DockerStore
from autocompact.environments.folder_store import FolderStore
from autocompact.environments.host import HostParts, host_parts
from autocompact.errors import InfrastructureError, Unavailable, UserError
from autocompact.sandbox.apptainer import open_apptainer
from autocompact.sandbox.base import Environment, Opener, Sandbox
from autocompact.sandbox.bubblewrap import open_bubblewrap
from autocompact.sandbox.docker import open_docker
from autocompact.sandbox.network import find_slirp4netns
from autocompact.tasks.task import Checkout, Image, InlineFiles, Repository, image_of
from autocompact.utils import plugins
from autocompact.utils.hashing import digest


class SandboxBackend:
    """Starts sandboxes. Subclass it and write `open` to use a hosted service.

    Name the subclass in `sandbox.backend`, as `file.py:Name` or as an object. `open` gives an
    object with the `run` method that `Sandbox` describes. In each new sandbox, the harness then
    writes the task's files, removes the later git history and activates the task's environment. It
    writes outside the repository too, so a sandbox must have a file system of its own.

    One instance serves many episodes at once, and may be used from more than one event loop. On
    Ray, each worker has a copy. `autocompact.testing.SandboxContract` tests a back end.
    """

    def open(
        self, environment: Environment, limits: SandboxConfig
    ) -> AbstractAsyncContextManager[Sandbox]:
        """Return an async context manager that starts a fresh sandbox, and ends it on exit.

        - Start from the image `environment.root`, with the image's environment variables. For a
          task with no image that name is empty. Then use an image with bash, git, tar, `python`
          and GNU's usual utilities, and with nothing in /testbed.
        - Run commands as root.
        - Share no files or processes with other sandboxes, and give the sandbox none of this
          machine's files or environment variables.
        - Give it no network unless `environment.network` is set.
        - Apply `limits.cpus`, `limits.memory_bytes` and `limits.processes` as far as you can.
        - End the sandbox and its processes on exit, also when a command has been cancelled.

        If the sandbox does not start, raise `InfrastructureError`, and the episode is retried. Any
        other exception from here or from `run` is treated as such a failure too, except for
        `UserError`, which stops the job. Raise that for a fault such as a wrong API key.
        """
        raise NotImplementedError

    def check(
        self, repositories: Sequence[Repository], limits: SandboxConfig, network: bool
    ) -> None:
        """Raise `UserError` if these tasks cannot run here. By default, check nothing.

        A job calls this before it starts, outside any event loop.
        """

    def prepare(self, repository: Repository) -> Environment:
        """Return what a task's sandboxes start from. By default, that is the task's own image.

        Override it to register the image with your service, and return the service's name for it as
        `root`. It runs on a thread before the task's first sandbox opens, so it may block.
        """
        if isinstance(repository, Image):
            return Environment(repository.name, digest(repository))
        if isinstance(repository, InlineFiles) and not (repository.corpus or repository.libraries):
            return Environment("")
        raise Unavailable(
            "this task is built from files on this machine, which a back end of your own cannot "
            "reach: give it an `image` that holds its repository at /testbed"
        )


class Store(Protocol):
    """Makes sanitized environments for one built-in back end, and keeps them."""

    def check_disk(self, images: Collection[Image]) -> None:
        """Raise `UserError` if the images will not fit on the disk."""

    def image(self, image: Image) -> Environment:
        """Return the environment of a task's own image, which is pulled if need be."""

    def build(self, checkout: Checkout) -> Environment:
        """Return the environment of a commit that is set up in a base image."""

    def host(self, parts: HostParts) -> Environment:
        """Return an environment that borrows this machine's programs."""


class BuiltInBackend(SandboxBackend):
    """A back end that keeps its environments in a store, and starts them with an opener."""

    def __init__(self, store: Store, opener: Opener) -> None:
        self._store, self._opener = store, opener

    def open(
        self, environment: Environment, limits: SandboxConfig
    ) -> AbstractAsyncContextManager[Sandbox]:
        """Start a sandbox with the opener."""
        return self._opener(environment, limits)

    def check(
        self, repositories: Sequence[Repository], limits: SandboxConfig, network: bool
    ) -> None:
        """Check that the disk has room for the tasks' images."""
        images = {digest(image): image for image in map(image_of, repositories) if image}
        self._store.check_disk(images.values())

    def prepare(self, repository: Repository) -> Environment:
        """Return the repository's sanitized environment from the store."""
        if isinstance(repository, Image):
            return self._store.image(repository)
        if isinstance(repository, Checkout) and repository.image:
            return self._store.build(repository)
        return self._store.host(host_parts(repository))


class _WithoutDaemon(BuiltInBackend):
    """The bubblewrap or Apptainer back end. Its check opens a sandbox, to test the kernel."""

    def __init__(self, name: str, needs: str, images: ImagesConfig, opener: Opener) -> None:
        super().__init__(FolderStore(images, opener), opener)
        self._failure = f"{name} does not work here (it needs {needs})"

    def check(
        self, repositories: Sequence[Repository], limits: SandboxConfig, network: bool
    ) -> None:
        super().check(repositories, limits, network)
        if network:
            find_slirp4netns()
        host = self.prepare(InlineFiles({}))
        bare = all(isinstance(each, InlineFiles) for each in repositories)
        asyncio.run(self._try(Environment(host.root, read_only=host.read_only, bare=bare), limits))

    async def _try(self, environment: Environment, limits: SandboxConfig) -> None:
        try:
            async with self.open(environment, limits) as sandbox:
                (await sandbox.run("true", 60, 1000)).expect("a trial")
        except InfrastructureError as error:
            raise UserError(f"{self._failure}: {error}") from error


def load_backend(name: str, images: ImagesConfig) -> SandboxBackend:
    """Return the back end that `sandbox.backend` names."""
    match name:
        case "docker":
            return BuiltInBackend(DockerStore(images), open_docker)
        case "bubblewrap":
            needs = "user namespaces, and for real repositories version 0.11 or later"
            return _WithoutDaemon(name, needs, images, open_bubblewrap)
        case "apptainer":
            return _WithoutDaemon(name, "user namespaces", images, open_apptainer)
    if not isinstance(own := plugins.instance(name, "sandbox.backend", "open"), SandboxBackend):
        raise UserError(f"sandbox.backend: {name} is no subclass of autocompact's SandboxBackend")
    return own
