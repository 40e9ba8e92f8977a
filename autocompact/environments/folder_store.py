"""Keeps environments as root folders in the cache, for the back ends that have no daemon."""

import asyncio
import re
import shutil
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from autocompact.config import ImagesConfig, SandboxConfig
from autocompact.environments import registry
from autocompact.environments.host import HostParts
from autocompact.environments.sanitize import SANITIZE_VERSION, sanitize
from autocompact.errors import Unavailable, UserError
from autocompact.sandbox.apptainer import open_apptainer
from autocompact.sandbox.base import SPOOL, Environment, Opener
from autocompact.tasks.task import Checkout, Image
from autocompact.utils.cache import built, cache_folder, is_built, run_on_host

_VARIABLES = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/root",
}


class FolderStore:
    """The store of bubblewrap and Apptainer."""

    def __init__(self, config: ImagesConfig, opener: Opener) -> None:
        self._config, self._opener = config, opener

    def check_disk(self, images: Collection[Image]) -> None:
        """Check that the cache has room for the images that are not unpacked yet."""
        missing = sum(not is_built("images", (image, SANITIZE_VERSION)) for image in images)
        registry.check_disk(cache_folder("images"), missing, self._config, unpacked=True)

    def image(self, image: Image) -> Environment:
        """Unpack the image into the cache and sanitize it, unless that is done already."""
        folder = built("images", (image, SANITIZE_VERSION), lambda to: self._make(image, to))
        return Environment(str(folder / "root"), (folder / "digest").read_text())

    def build(self, checkout: Checkout) -> Environment:
        """Refuse, because only Docker can build on a base image."""
        raise UserError("building from `image` and `source` needs Docker: leave `image` out")

    def host(self, parts: HostParts) -> Environment:
        """Lay out a root folder, into which this machine's programs are mounted."""

        def make(root: Path) -> None:
            parts.fill(root)
            if parts.tree:
                self._sanitize(parts.environment(str(root)), (), add_hook=False)

        return parts.environment(str(built("roots", (str(parts), SANITIZE_VERSION), make)))

    def _make(self, image: Image, folder: Path) -> None:
        self.check_disk([image])
        folder.mkdir()
        root = folder / "root"
        with tempfile.TemporaryDirectory(dir=folder) as layout:
            self._fetch(image.name, f"oci:{layout}:image")
            digest, settings = _configuration(Path(layout))
            if self._opener is open_apptainer:
                options = ["--disable-cache", "--fix-perms", "--sandbox"]
                _run("apptainer", "build", *options, root, f"oci:{layout}")
            else:
                _run("umoci", "raw", "unpack", "--rootless", "--image", f"{layout}:image", root)
        (folder / "digest").write_text(digest)
        (root / SPOOL[1:]).mkdir(exist_ok=True)
        variables = dict(entry.split("=", 1) for entry in settings.get("Env") or [])
        self._sanitize(
            Environment(str(root), variables=_VARIABLES | variables), image.exports, True
        )

    def _fetch(self, name: str, target: str) -> None:
        """Copy an image to an OCI layout, from `images.archives` or else from its registry."""
        if archive := registry.archive_with(name, self._config):
            _run("skopeo", "copy", f"docker-archive:{archive}:{name}", target)
            return
        source = registry.full_name(name, self._config.mirror)
        # As in Docker, only a registry on this machine may do without a certificate.
        plain = ["--src-tls-verify=false"] if re.match(r"(localhost|127[\d.]+)[:/]", source) else []

        def pull() -> None:
            try:
                _run("skopeo", "copy", *plain, f"docker://{source}", target)
            except Unavailable as error:
                raise registry.PullError(str(error)) from error

        registry.pull_patiently(source, pull, self._config)

    def _sanitize(self, environment: Environment, exports: Sequence[str], add_hook: bool) -> None:
        async def run() -> None:
            async with self._opener(
                replace(environment, writable=True), SandboxConfig()
            ) as sandbox:
                await sanitize(sandbox, exports, add_hook)

        asyncio.run(run())


def _run(program: str, *arguments: str | Path) -> None:
    if not shutil.which(program):
        raise UserError(f"unpacking images without Docker needs `{program}` on PATH")
    run_on_host(program, *arguments)


def _configuration(layout: Path) -> tuple[str, dict[str, Any]]:
    """Return the digest of the one image in an OCI layout, and its settings for a container."""

    def blob(entry: dict[str, str]) -> Any:
        return msgspec.json.decode(
            (layout / "blobs" / entry["digest"].replace(":", "/")).read_bytes()
        )

    index = msgspec.json.decode((layout / "index.json").read_bytes())
    entry = blob(index["manifests"][0])["config"]
    return entry["digest"], blob(entry).get("config") or {}
