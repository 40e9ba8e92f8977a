"""Builds what a task's sandbox holds, once per machine, in the user's cache folder."""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from filelock import FileLock

from autocompact.errors import UserError
from autocompact.hashing import digest
from autocompact.sandbox.base import REPOSITORY, Environment
from autocompact.tasks.task import InlineFiles, SourceRelease

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
GIT_DEFAULTS = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
# Files keep their bytes, whatever the repository's own attributes ask for.
GIT_ATTRIBUTES = "* -text -filter -ident -working-tree-encoding\n"
GIT_EXCLUDES = "__pycache__/\n.pytest_cache/\n.hypothesis/\n"


def prepare(repository: SourceRelease | InlineFiles) -> Environment:
    if isinstance(repository, InlineFiles):
        return _own_python()
    python = _find_python(repository.python)
    packages = repository.pip_packages
    venv = _built("venvs", (str(python), packages), lambda to: _make_venv(python, packages, to))
    tree = _built("trees", repository.sha256, lambda to: _make_tree(venv, repository, to))
    variables = {
        "PATH": f"{venv}/bin:{SYSTEM_PATH}",
        "PYTHONPATH": os.path.normpath(f"{REPOSITORY}/{repository.pythonpath}"),
    }
    return Environment(tree, (venv, *_installation(python)), variables=variables)


@cache
def _own_python() -> Environment:
    python = Path(sys.base_prefix, "bin", "python{}.{}".format(*sys.version_info)).resolve()
    links = {"/.bin/python": str(python), "/.bin/python3": str(python)}
    return Environment(None, _installation(python), links, {"PATH": f"/.bin:{SYSTEM_PATH}"})


def _installation(python: Path) -> tuple[Path, ...]:
    return python.parent, python.parent.parent / "lib"


@cache
def _find_python(version: str) -> Path:
    """The variable makes pyenv's shims answer for a version that is installed but not active."""
    try:
        command = [f"python{version}", "-c", "import sys; print(sys.executable)"]
        return Path(_run(*command, variables={"PYENV_VERSION": version}).strip()).resolve()
    except UserError as error:
        raise UserError(f"the tasks need python{version} on PATH: {error}") from None


def _built(kind: str, key: object, build: Callable[[Path], None]) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = home / "autocompact" / kind / digest(key)
    done = folder.with_suffix(".done")
    if not done.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)
                build(folder)
                done.touch()
    return folder


def _make_venv(python: Path, packages: list[str], folder: Path) -> None:
    _run(python, "-m", "venv", folder)
    if packages:
        _run(folder / "bin/python", "-m", "pip", "install", "--no-deps", "--", *packages)


def _make_tree(venv: Path, release: SourceRelease, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        scratch = Path(name)
        wanted = scratch / "wanted.txt"
        wanted.write_text(f"{release.sdist} --hash=sha256:{release.sha256}\n")
        options = ["--no-deps", "--no-binary", release.sdist.partition("==")[0]]
        _run(venv / "bin/python", "-m", "pip", "download", *options, "-r", wanted, "-d", scratch)
        with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
            archive.extractall(scratch / "unpacked", filter="data")
        next((scratch / "unpacked").iterdir()).rename(folder)

    def git(*arguments: str) -> None:
        identity = ["-c", "user.name=autocompact", "-c", "user.email=autocompact@localhost"]
        _run("git", "-C", folder, "-c", "gc.auto=0", *identity, *arguments, variables=GIT_DEFAULTS)

    git("init", "--template=", "--initial-branch=main")
    (folder / ".git/info").mkdir()
    (folder / ".git/info/attributes").write_text(GIT_ATTRIBUTES)
    (folder / ".git/info/exclude").write_text(GIT_EXCLUDES)
    git("add", "--all", "--force")
    git("commit", "--message", release.sdist)


def _run(*command: str | Path, variables: dict[str, str] | None = None) -> str:
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, env=inherited | (variables or {})
        )
    except OSError as error:
        raise UserError(f"{command[0]} cannot be run: {error.strerror}") from error
    if done.returncode:
        raise UserError(f"`{' '.join(map(str, command[:5]))}` failed: {done.stderr[-600:]}")
    return done.stdout
