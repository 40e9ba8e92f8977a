"""Keeps environments as images in a Docker daemon. Nothing about them is stored elsewhere."""

import asyncio
import json
import tarfile
import tempfile
from collections.abc import Callable, Collection, Iterable, Sequence
from compression import zstd
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from docker.errors import APIError, NotFound
from docker.utils import parse_repository_tag

from autocompact.config import ImagesConfig, SandboxConfig
from autocompact.environments import registry
from autocompact.environments.host import HostParts
from autocompact.environments.package_settings import package_settings, paths_in
from autocompact.environments.sanitize import SANITIZE_VERSION, sanitize
from autocompact.errors import InfrastructureError, Unavailable, UserError
from autocompact.sandbox.base import REPOSITORY, Environment
from autocompact.sandbox.docker import daemon, daemon_errors, open_docker
from autocompact.tasks.git_source import check_out
from autocompact.tasks.task import Checkout, Image
from autocompact.utils.cache import cache_folder, without_passwords
from autocompact.utils.hashing import digest


class DockerStore:
    """The store of the Docker back end."""

    def __init__(self, config: ImagesConfig) -> None:
        self._config = config
        try:
            with daemon_errors():
                self._api, self._about = daemon()
        except InfrastructureError as error:
            advice = "start it, set DOCKER_HOST, or set sandbox.backend=bubblewrap"
            raise UserError(f"no Docker daemon answers ({advice}): {error}") from error
        self._is_local = self._api.base_url == "http+docker://localhost"

    def check_disk(self, images: Collection[Image]) -> None:
        """Check a local daemon's disk. A remote daemon does not tell how much room it has."""
        folder = Path(self._about["DockerRootDir"])
        if self._is_local and folder.exists():
            missing = sum(not self._find(image.name) for image in images)
            registry.check_disk(folder, missing, self._config, unpacked=False)

    def image(self, image: Image) -> Environment:
        """Obtain the image, and return a sanitized copy of it."""
        found = self._obtain(image.name)
        return self._sanitized(found["Id"], image.exports, found["Id"])

    def build(self, checkout: Checkout) -> Environment:
        """Build an image that holds the commit after its `setup`, and return a sanitized copy."""
        base = self._obtain(checkout.image or "")["Id"]
        name = f"autocompact/built:{digest(base, checkout)}"
        if not self._find(name):
            setup = json.dumps(["/bin/bash", "-ec", checkout.setup])
            settings = {k: value for k, value in package_settings().items() if not paths_in(value)}
            steps = [f"FROM {base}", "USER 0", f"COPY tree {REPOSITORY}", f"WORKDIR {REPOSITORY}"]
            steps += [*(f"ARG {key}" for key in settings), f"RUN {setup}"]

            def fill(folder: Path) -> None:
                check_out(checkout, folder / "tree")
                (folder / "Dockerfile").write_text("\n".join(steps))

            self._send(fill, lambda file: self._build(file, name, settings))
        return self._sanitized(name, (), digest(base, checkout))

    def host(self, parts: HostParts) -> Environment:
        """Import a nearly empty image, into which this machine's programs are mounted."""
        if not self._is_local:
            raise UserError(
                "a task with no image runs on this machine's Python: use a local daemon"
            )
        name = f"autocompact/local:{digest(str(parts))}"
        if not self._find(name):
            repository, tag = name.split(":")
            self._send(parts.fill, lambda file: self._api.import_image(file, repository, tag))
        environment = parts.environment(name)
        if environment.bare:
            return environment
        return replace(environment, root=self._sanitize(environment, (), add_hook=False))

    def _sanitized(self, image: str, exports: Sequence[str], content: str) -> Environment:
        return Environment(self._sanitize(Environment(image), exports, add_hook=True), content)

    def _sanitize(self, environment: Environment, exports: Sequence[str], add_hook: bool) -> str:
        """Return the name of the sanitized image, which is made on first use."""
        name = f"autocompact/sanitized:{digest(environment.root, exports, SANITIZE_VERSION)}"

        async def make() -> None:
            async with open_docker(environment, SandboxConfig()) as container:
                await sanitize(container, exports, add_hook)
                await container.save(name)

        if not self._find(name):
            asyncio.run(make())
        return name

    def _find(self, name: str) -> Any:
        with daemon_errors():
            try:
                return self._api.inspect_image(name)
            except NotFound:
                return None

    def _obtain(self, name: str) -> Any:
        """Return an image's description, after loading or pulling the image if it is missing."""
        if found := self._find(name):
            return found
        self.check_disk([Image(name)])
        source = name
        with daemon_errors():
            if archive := registry.archive_with(name, self._config):
                # Older daemons unpack gzip themselves, but not zstd.
                opener = zstd.open if archive.suffix.lower() == ".zst" else open
                with opener(archive, "rb") as file:
                    chunks = iter(partial(file.read, 1 << 20), b"")
                    if fault := _first_error(self._api.load_image(chunks)):
                        raise UserError(f"{archive} cannot be loaded: {fault}")
            else:
                source = registry.full_name(name, self._config.mirror)
                registry.pull_patiently(source, lambda: self._pull(source), self._config)
                if "@" not in name:  # With this tag, SWE-bench's own harness finds it too.
                    self._api.tag(source, *parse_repository_tag(name))
            return self._api.inspect_image(source)

    def _pull(self, name: str) -> None:
        try:
            fault = _first_error(self._api.pull(name, stream=True, decode=True))
        except APIError as error:
            fault = str(error.explanation or error)
        if fault:
            raise registry.PullError(fault)

    def _send(self, fill: Callable[[Path], None], use: Callable[[Any], object]) -> None:
        """Fill a temporary folder, and hand it to `use` as an open tar file."""
        with tempfile.TemporaryDirectory(dir=cache_folder("scratch")) as name:
            folder, path = Path(name, "content"), Path(name, "content.tar")
            fill(folder)
            with tarfile.open(path, "w") as archive:
                archive.add(
                    folder, ".", filter=lambda member: member.replace(uid=0, gid=0, deep=False)
                )
            with daemon_errors(), path.open("rb") as file:
                use(file)

    def _build(self, context: Any, name: str, settings: dict[str, str]) -> None:
        options = {"custom_context": True, "forcerm": True, "rm": True, "decode": True}
        # A proxy's address may hold a password.
        given = {"buildargs": settings, "use_config_proxy": False}
        events = list(self._api.build(fileobj=context, tag=name, **options, **given))
        if fault := _first_error(events):
            said = "".join(event.get("stream", "") for event in events)[-600:]
            raise Unavailable(without_passwords(f"`setup` failed: {said} {fault}"))


def _first_error(events: Iterable[dict[str, Any]]) -> str | None:
    """Return the first error among the daemon's progress lines, which come with status 200."""
    return next((str(event["error"]) for event in events if "error" in event), None)
