"""Obtains images for the built-in back ends: mirrors, archives, pull limits and disk space."""

import logging
import re
import shutil
import tarfile
from collections.abc import Callable
from compression.zstd import ZstdError
from functools import cache
from pathlib import Path

import msgspec
import tenacity
from docker.auth import INDEX_NAME, resolve_repository_name

from autocompact.config import ImagesConfig
from autocompact.errors import InfrastructureError, Unavailable, UserError

log = logging.getLogger(__name__)

_TRIES = 4
_ARCHIVES = "*.tar", "*.tar.gz", "*.tar.zst"
_LIMITED = re.compile(r"too ?many ?requests|rate limit", re.IGNORECASE)
_REFUSED = re.compile(
    r"not found|manifest unknown|name unknown|denied|unauthorized|authentication required"
    r"|no basic auth|invalid username|no matching manifest|invalid reference",
    re.IGNORECASE,
)


class PullError(Exception):
    """A pull failed. The message is the registry's own."""


class _Saved(msgspec.Struct):
    RepoTags: list[str] | None = None


def full_name(image: str, mirror: str | None = None) -> str:
    """Return the image's name with its registry. A mirror replaces only Docker Hub."""
    registry, name = resolve_repository_name(image)
    if registry != INDEX_NAME:
        return image
    host = re.sub(r"^https?://", "", mirror or registry).rstrip("/")
    return f"{host}/{name}" if "/" in name else f"{host}/library/{name}"


def archive_with(image: str, config: ImagesConfig) -> Path | None:
    """Return the file in `images.archives` that holds the image, if there is one."""
    return _archives(config.archives).get(full_name(image)) if config.archives else None


@cache
def _archives(place: str) -> dict[str, Path]:
    """Return the archive of each image in a file or a folder, by the image's full name."""
    given, found = Path(place).expanduser(), dict[str, Path]()
    if not given.exists():
        raise UserError(f"images.archives: there is no {given}")
    files = [path for name in _ARCHIVES for path in sorted(given.glob(name, case_sensitive=False))]
    for path in files if given.is_dir() else [given]:
        try:
            with tarfile.open(path) as archive:
                manifest = archive.extractfile("manifest.json")
                saved = msgspec.json.decode(manifest.read() if manifest else b"", type=list[_Saved])
        except (tarfile.TarError, ZstdError, EOFError, KeyError, msgspec.DecodeError) as error:
            raise UserError(f"{path} is not a whole archive from `docker save`: {error}") from error
        found |= {full_name(tag): path for image in saved for tag in image.RepoTags or []}
    return found


def pull_patiently(name: str, pull: Callable[[], object], config: ImagesConfig) -> None:
    """Pull an image. Wait out a pull limit, retry a passing fault, and give up on a refusal."""

    def cause(state: tenacity.RetryCallState) -> str:
        return str(state.outcome and state.outcome.exception())

    def give_up(state: tenacity.RetryCallState) -> bool:
        if _LIMITED.search(cause(state)):
            return (state.seconds_since_start or 0) >= config.patience
        return state.attempt_number >= _TRIES or _is_final(cause(state))

    def say(state: tenacity.RetryCallState) -> None:
        log.warning("%s: trying again in %.0f s: %s", name, state.upcoming_sleep, cause(state))

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(PullError),
        wait=tenacity.wait_exponential_jitter(max=600),
        stop=give_up,
        before_sleep=say,
        reraise=True,
    )
    try:
        retrying(pull)
    except PullError as error:
        if _LIMITED.search(str(error)):
            advice = "`docker login`, or set images.mirror"
            raise UserError(f"{name}: the pull limit has not lifted; {advice}: {error}") from error
        if "no space left" in str(error).lower():
            raise UserError(f"{name}: the disk is full: {error}") from error
        if _REFUSED.search(str(error)):
            raise Unavailable(f"{name} is absent, or needs `docker login`: {error}") from error
        raise InfrastructureError(f"{name} cannot be pulled: {error}") from error


def _is_final(cause: str) -> bool:
    return "no space left" in cause.lower() or bool(_REFUSED.search(cause))


def image_gb(config: ImagesConfig, unpacked: bool) -> float:
    """Return the disk space, in GiB, that one more image is expected to take.

    It is less under Docker, where the images of one repository share most of their layers.
    """
    return (3 if unpacked else 1) if config.size_gb is None else config.size_gb


def check_disk(folder: Path, images: int, config: ImagesConfig, unpacked: bool) -> None:
    """Raise `UserError` unless the folder's disk has room for this many more images."""
    each = image_gb(config, unpacked)
    free, needed = shutil.disk_usage(folder).free / 2**30, images * each + config.reserve_gb
    if images and free < needed:
        raise UserError(
            f"{folder} has {free:.0f} GiB free, and {images} images need about {needed:.0f} "
            f"(images.size_gb={each:g} each, and images.reserve_gb={config.reserve_gb:g})"
        )
