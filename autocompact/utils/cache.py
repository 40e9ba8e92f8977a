"""The user's cache folder, and the running of host programs, such as git, that fill it."""

import logging
import os
import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

import msgspec
from filelock import FileLock

from autocompact.errors import Unavailable, UserError
from autocompact.utils.hashing import digest

# Git sets these inside its hooks, where they would point our commands at another repository.
_OTHER_REPOSITORY = {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"}


def cache_folder(kind: str) -> Path:
    """Return the cache's folder for this kind of content, and create it if needed."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = home.resolve() / "autocompact" / kind
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def is_built(kind: str, key: object) -> bool:
    """Return whether `built` has finished the folder for this key."""
    folder = cache_folder(kind) / digest(key)
    return folder.with_suffix(".done").exists() and folder.exists()


def built(kind: str, key: object, build: Callable[[Path], None]) -> Path:
    """Return the cached folder for `key`, after calling `build` to make it if needed.

    A lock ensures that it is built once per machine. It is built at its final path, because its
    contents may not be movable.
    """
    folder = cache_folder(kind) / digest(key)
    if not is_built(kind, key):
        with FileLock(folder.with_suffix(".lock")):
            if not is_built(kind, key):
                folder.with_suffix(".done").unlink(missing_ok=True)
                if folder.exists():
                    run_on_host("chmod", "-R", "u+rwX", folder)
                    shutil.rmtree(folder)
                build(folder)
                folder.with_suffix(".done").touch()
    return folder


def run_on_host(
    *command: str | Path, variables: dict[str, str] | None = None, folder: Path | None = None
) -> bytes:
    """Run one of the host's tools, such as git, and return its standard output.

    There is no sandbox, so this must never run anything that a model or a task wrote.
    """
    inherited = {key: value for key, value in os.environ.items() if key not in _OTHER_REPOSITORY}
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            stdin=subprocess.DEVNULL,
            env=inherited | (variables or {}),
            cwd=folder,
        )
    except OSError as error:
        raise UserError(f"{command[0]} cannot be run: {error.strerror}") from error
    if done.returncode:
        said = (done.stderr or done.stdout).decode(errors="replace")
        name = " ".join([Path(command[0]).name, *map(str, command[1:4])])
        kind = UserError if "no space left" in said.lower() else Unavailable
        raise kind(f"`{without_passwords(name)}` failed: {without_passwords(said)[-600:]}")
    return done.stdout


def without_passwords(text: str) -> str:
    """Remove the user name and password from each URL in the text."""
    return re.sub(r"://[^/\s]*@", "://", text)


def read_cached[Record](path: Path, kind: type[Record]) -> Record | None:
    """Return a record from a cache of JSON files, or None if it is absent or damaged."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind) if path.exists() else None
    except msgspec.DecodeError:
        logging.getLogger(__name__).warning("%s is damaged, so it is made again", path)
        return None
