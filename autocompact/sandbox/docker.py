"""The Docker back end: a container with one attached shell, on a local or a remote daemon."""

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cache, partial
from typing import Any

import docker
from docker.errors import DockerException, NotFound
from docker.types import Mount
from urllib3.exceptions import HTTPError

from autocompact.config import SandboxConfig
from autocompact.errors import InfrastructureError
from autocompact.sandbox.base import SPOOL, Environment, is_abandoned, owner
from autocompact.sandbox.shell import START, AttachedShell, spool_bytes

log = logging.getLogger(__name__)

LABEL = "autocompact.owner"
_SNAPSHOTS = "autocompact/snapshot"
_API_SECONDS = 600
_REMOVAL_TRIES = 16
_DROPPED_CAPABILITIES = ["NET_RAW", "MKNOD", "AUDIT_WRITE", "SETFCAP", "SETPCAP", "SYS_CHROOT"]
# When memory runs out, the kernel should kill the command and not the attached shell.
_LIMITS = "echo 1000 >/proc/self/oom_score_adj"


@contextmanager
def daemon_errors() -> Iterator[None]:
    """Turn any failure to talk to the daemon into an `InfrastructureError`."""
    try:
        yield
    except (DockerException, OSError, HTTPError) as error:
        raise InfrastructureError(f"the Docker daemon failed: {error}") from error


@cache
def daemon() -> tuple[Any, dict[str, Any]]:
    """Return the API client of the daemon that DOCKER_HOST names, and its `docker info`."""
    api = docker.from_env(timeout=_API_SECONDS, max_pool_size=256).api
    reap(api)
    return api, api.info()


def reap(api: Any) -> None:
    """Remove the containers and snapshots that ended jobs have left behind.

    A container is left when its job is killed between creating and starting it.
    """
    for container in api.containers(all=True, filters={"label": LABEL}):
        unstarted = container["State"] == "created"
        forgotten = unstarted and container["Created"] < time.time() - 6 * _API_SECONDS
        if forgotten or is_abandoned(container["Labels"][LABEL]):
            _remove(api, container["Id"])
    for name in (name for image in api.images(_SNAPSHOTS) for name in image["RepoTags"] or ()):
        if is_abandoned(name.partition(":")[2].partition(".")[0]):
            remove_snapshot(name, api)


def snapshot_name() -> str:
    """Return a new name for the image of a saved container, marked with its owner."""
    return f"{_SNAPSHOTS}:{owner()}.{secrets.token_hex(8)}"


def remove_snapshot(name: str, api: Any = None) -> None:
    """Remove a snapshot if possible. Otherwise the next job removes it."""
    with suppress(DockerException, OSError, HTTPError):
        (api or daemon()[0]).remove_image(name, force=True)


def _remove(api: Any, name: str) -> None:
    """Remove a container, retrying for a while, and warn if it stays."""
    for attempt in range(_REMOVAL_TRIES):
        try:
            api.remove_container(name, force=True, v=True)
            return
        except NotFound:
            return
        except (DockerException, OSError) as error:  # A removal may be under way already.
            cause = error
            if attempt >= 2 and not isinstance(error, DockerException):
                break  # The daemon is down, and the episode is waiting to move to another node.
            time.sleep(0.01 * 1.6**attempt)
    log.warning("container %s could not be removed, so the next job will try: %s", name, cause)


class Container(AttachedShell):
    """A sandbox that is a Docker container, and also the channel to its attached shell.

    All calls to the daemon run in order on one thread, so a removal cannot overtake a slow
    creation.
    """

    def __init__(self, environment: Environment, config: SandboxConfig) -> None:
        super().__init__(self, environment, config, _LIMITS)
        self._name = f"autocompact-{secrets.token_hex(8)}"
        self._thread = ThreadPoolExecutor(1, self._name)
        self._api: Any = None
        self._socket: Any = None

    async def start(self, environment: Environment, config: SandboxConfig) -> None:
        """Create the container, attach to it, and start it."""
        with daemon_errors():
            await self._call(self._start, environment, config)

    async def send(self, data: bytes) -> None:
        """Write to the container's standard input."""
        await self._call(self._socket.sendall, data)

    async def receive(self) -> bytes:
        """Return the next frame of the container's output."""
        return await self._call(self._read_frame)

    async def save(self, image: str) -> None:
        """Store the container's files as an image with this name."""
        with daemon_errors():
            commit = partial(self._api.commit, changes=f'LABEL {LABEL}=""')
            await self._call(commit, self._name, *image.split(":"))

    async def close(self) -> None:
        """Remove the container, even if the caller is cancelled meanwhile."""
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # This frees the thread if it is reading.
        closing = self._call(self._close)
        self._thread.shutdown(wait=False)
        await asyncio.shield(closing)

    def _call[Value](
        self, function: Callable[..., Value], *arguments: object
    ) -> asyncio.Future[Value]:
        return asyncio.wrap_future(self._thread.submit(function, *arguments))

    def _start(self, environment: Environment, config: SandboxConfig) -> None:
        self._api, about = daemon()
        host = self._api.create_host_config(
            auto_remove=True,
            init=False,
            network_mode="bridge" if environment.network else "none",
            cap_drop=_DROPPED_CAPABILITIES,
            security_opt=["no-new-privileges"],
            nano_cpus=min(config.cpus, about["NCPU"]) * 10**9,
            mem_limit=config.memory_bytes,
            memswap_limit=config.memory_bytes,
            shm_size=config.memory_bytes // 4,
            pids_limit=config.processes,
            tmpfs={SPOOL: f"size={spool_bytes(config)}"},
            mounts=[Mount(str(p), str(p), "bind", read_only=True) for p in environment.read_only],
            log_config={"type": "none"},
        )
        # When our connection closes, the shell's input ends, and Docker removes the container.
        self._api.create_container(
            environment.root,
            name=self._name,
            entrypoint=START,
            command=[],
            user="0:0",
            working_dir="/",
            hostname="sandbox",
            stdin_open=True,
            stop_signal="SIGKILL",
            healthcheck={"test": ["NONE"]},
            labels={LABEL: owner()},
            host_config=host,
            use_config_proxy=False,  # A proxy's address may hold a password.
        )
        streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
        self._attached = self._api.attach_socket(self._name, streams)
        self._socket = getattr(self._attached, "_sock", self._attached)
        self._socket.settimeout(None)
        self._api.start(self._name)

    def _close(self) -> None:
        if self._socket:
            # A response that outlives its socket prints a traceback when it is garbage-collected.
            self._attached._response.close()
            self._socket.close()
        if self._api:
            _remove(self._api, self._name)

    def _read_frame(self) -> bytes:
        """Read one frame of output. Its header has eight bytes, of which four give its size."""
        return self._read(int.from_bytes(self._read(8)[4:]))

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size and (chunk := self._socket.recv(size - len(data))):
            data += chunk
        return data


@asynccontextmanager
async def open_docker(environment: Environment, config: SandboxConfig) -> AsyncIterator[Container]:
    """Open a sandbox on the environment's image with Docker."""
    container = Container(environment, config)
    try:
        await container.start(environment, config)
        yield container
    finally:
        await container.close()
