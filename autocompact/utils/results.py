"""Writes a job's results so that no earlier file is lost, and damage is detected."""

import hashlib
import itertools
import json
import logging
import re
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from autocompact.errors import UserError
from autocompact.utils.files import write_atomically, write_json

log = logging.getLogger(__name__)

CHECKSUMS = "SHA256SUMS"  # This file is in the format that `sha256sum --check` reads.
_WRITTEN = ".written.json"  # The hash of each result in a folder, as we last wrote it.
_READERS = 16


def set_aside(path: Path, label: str) -> Path:
    """Rename a file or folder to NAME.LABEL, with a number if that is taken."""
    endings = itertools.chain([label], (f"{label}-{n}" for n in itertools.count(2)))
    places = (path.with_name(f"{path.name}.{ending}") for ending in endings)
    return path.rename(next(place for place in places if not place.exists()))


@contextmanager
def atomic_folder(path: Path, label: str = "earlier") -> Iterator[Path]:
    """Yield a folder to fill, which moves to `path` only once it is complete and has checksums.

    A folder that is already there is set aside under `label`.
    """
    with _scratch(path) as partial:
        yield partial
        files = sorted(each for each in partial.iterdir() if each.name[0] != ".")
        with ThreadPoolExecutor(_READERS) as readers:
            sums = zip(readers.map(_checksum, files), files, strict=True)
        lines = "".join(f"{checksum}  {file.name}\n" for checksum, file in sums)
        write_atomically(partial / CHECKSUMS, lines.encode())
        if path.exists() and any(path.iterdir()):
            log.info("the earlier %s is kept as %s", path, set_aside(path, label))
        partial.rename(path)


def checksums(folder: Path) -> dict[str, str]:
    """Return each file's checksum by its name. Release 0.1 stored none."""
    path = folder / CHECKSUMS
    text = path.read_text(errors="replace") if path.exists() else ""
    return {name: checksum for checksum, name in re.findall(r"(?m)^(\w{64})  (.+)\n", text)}


def damage_in(folder: Path, may_be_edited: bool = False) -> str | None:
    """Return the name of a file that is missing or not as it was written, if there is one.

    With `may_be_edited`, a changed settings file counts only if it can no longer be read.
    """
    known = checksums(folder)

    def is_damaged(path: Path) -> bool:
        is_weights = path.suffix == ".safetensors"
        if not path.is_file():
            return True
        if path.name in known and (is_weights or not may_be_edited):
            return _checksum(path) != known[path.name]
        return not _is_whole(path)

    found = (path.name for path in folder.glob("[!.]*") if path.suffix in (".safetensors", ".json"))
    files = [folder / name for name in sorted({*known, *found})]
    with ThreadPoolExecutor(_READERS) as readers:
        damaged = itertools.compress(files, readers.map(is_damaged, files))
        return next((path.name for path in damaged), None)


@contextmanager
def results_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill, whose files then move into `path` by the rules of `write_result`."""
    with _scratch(path) as partial:
        yield partial
        path.mkdir(exist_ok=True)
        for file in sorted(partial.iterdir()):
            _publish(file, path / file.name)


def write_result(path: Path, content: bytes) -> None:
    """Write a file that a rerun makes again, and that a user may have edited since.

    If the content is the same as last time, the edited file stays in place. Otherwise it is set
    aside.
    """
    write_atomically(new := path.with_name(f".{path.name}.new"), content)
    _publish(new, path)


def _publish(new: Path, path: Path) -> None:
    """Move the file `new` to `path`, without losing a user's edit of the file there."""
    written: dict[str, str] = {}
    with suppress(FileNotFoundError, ValueError):
        written = json.loads(path.with_name(_WRITTEN).read_bytes())
    before, now = written.get(path.name), _checksum(new)
    if path.exists() and _checksum(path) not in (before, now):
        if before == now:
            log.warning("%s has been changed, and stays so. Delete it to have it made again", path)
            new.unlink()
            return
        log.warning("the earlier %s is kept as %s", path, set_aside(path, "earlier"))
    new.replace(path)
    write_json(path.with_name(_WRITTEN), written | {path.name: now})


@contextmanager
def _scratch(path: Path) -> Iterator[Path]:
    """Yield an empty temporary folder beside `path`, and remove it afterwards."""
    partial = path.with_name(f".{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        yield partial
    except Exception as error:
        # Libraries in Rust, such as safetensors, report a full disk in errors of their own.
        if isinstance(error, OSError) or "(os error" in str(error):
            raise UserError(f"{path} cannot be written: {error}") from error
        raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _checksum(path: Path) -> str:
    state = path.stat()
    # A large file's checksum is cached, because each stage that uses a model checks it.
    is_large = state.st_size > 1 << 26
    return (_remembered if is_large else _sha256)(path, state.st_size, state.st_ctime_ns)


def _sha256(path: Path, *version: int) -> str:
    """Return the file's SHA-256. `version` serves only as part of the cache's key."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


_remembered = lru_cache(maxsize=1024)(_sha256)


def _is_whole(path: Path) -> bool:
    """Return whether the file is not truncated, which is all that shows without a checksum."""
    from safetensors import SafetensorError, safe_open

    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "np")
    except ValueError, SafetensorError:
        return False
    return True
