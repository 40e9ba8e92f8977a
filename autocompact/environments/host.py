"""Environments for tasks with no image, made of this machine's programs and a Python venv."""

import asyncio
import hashlib
import os
import shutil
import sys
import tarfile
import tempfile
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from autocompact.config import SandboxConfig
from autocompact.environments.package_settings import package_settings, paths_to_mount
from autocompact.environments.sanitize import WITNESS_HOOK
from autocompact.errors import Unavailable, UserError
from autocompact.sandbox.base import BASELINE, REPOSITORY, SPOOL, Environment, Result, shell
from autocompact.sandbox.bubblewrap import open_bubblewrap
from autocompact.sandbox.limits import host_memory
from autocompact.tasks.git_source import check_out
from autocompact.tasks.task import Checkout, InlineFiles, SourceRelease
from autocompact.utils.cache import built, run_on_host, without_passwords
from autocompact.utils.hashing import digest

_SYSTEM = [*map(Path, ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"])]
_SETTINGS = ["/etc/alternatives", "/etc/ld.so.cache", "/etc/mime.types", "/etc/protocols"]
_EMPTY_FOLDERS = ["/dev", "/etc", "/proc", "/tmp", REPOSITORY, BASELINE, SPOOL]
_BUILD_SECONDS = 6 * 3600


@dataclass(frozen=True)
class HostParts:
    """The folders of this machine that make up an environment with no image."""

    digest: str  # A hash of what was asked for. It holds no path, so that a run can be moved.
    python: Path
    venv: Path
    tree: Path | None = None  # The repository's files. A task with inline files has none here.
    variables: dict[str, str] = field(default_factory=dict)
    mounts: tuple[Path, ...] = ()  # Further paths to mount read-only.

    def environment(self, root: str) -> Environment:
        """Return the environment that mounts these parts into `root`."""
        variables = {"PATH": f"{self.venv}/bin:/usr/local/bin:/usr/bin:/bin", "HOME": "/tmp"}
        variables |= {"LANG": "C.UTF-8", "PAGER": "cat"} | self.variables
        return Environment(root, self.digest, self._read_only(), variables, bare=self.tree is None)

    def _read_only(self) -> tuple[Path, ...]:
        system = [path for path in _SYSTEM if not path.is_symlink()]
        others = [self.python.parent, self.python.parent.parent / "lib", self.venv, *self.mounts]
        others = [path for path in others if not any(map(path.is_relative_to, _SYSTEM))]
        return tuple(filter(Path.exists, (*system, *map(Path, _SETTINGS), *others)))

    def fill(self, root: Path) -> None:
        """Lay out a root folder, with the repository and a mount point for each read-only path."""

        def inside(path: Path | str) -> Path:
            place = root / Path(path).relative_to("/")
            place.parent.mkdir(parents=True, exist_ok=True)
            return place

        for name in _EMPTY_FOLDERS:
            inside(name).mkdir()
        for path in filter(Path.is_symlink, _SYSTEM):
            inside(path).symlink_to(path.readlink())
        for path in self._read_only():
            inside(path).mkdir(exist_ok=True) if path.is_dir() else inside(path).touch()
        if self.tree:
            shutil.copytree(self.tree, inside(REPOSITORY), symlinks=True, dirs_exist_ok=True)
            inside(self.tree).symlink_to(REPOSITORY)  # An editable install points at `tree`.


def host_parts(repository: SourceRelease | Checkout | InlineFiles) -> HostParts:
    """Return the parts of a repository's environment, and build those that the cache lacks."""
    if isinstance(repository, InlineFiles):
        python = Path(sys.base_prefix, "bin", "python{}.{}".format(*sys.version_info)).resolve()
        key = (str(python), WITNESS_HOOK)
        venv = built("venvs", key, lambda to: _venv(python, to, "--without-pip"))
        mounts = tuple(map(Path, filter(None, (repository.corpus, repository.libraries))))
        return HostParts(digest(python.name), python, venv, mounts=mounts)
    python = _find_python(repository.python)
    content = digest(python.name, repository)
    if isinstance(repository, Checkout):
        setting = (str(python), repository, WITNESS_HOOK)
        folder = built("checkouts", setting, lambda to: _set_up(python, repository, to))
        return HostParts(content, python, folder / "venv", folder / "repository")
    packages = repository.pip_packages
    pinned = (str(python), packages, WITNESS_HOOK)
    venv = built("venvs", pinned, lambda to: _install(python, packages, to))
    tree = built("releases", repository.sha256, lambda to: _download(python, venv, repository, to))
    imports = os.path.normpath(f"{REPOSITORY}/{repository.pythonpath}")
    return HostParts(content, python, venv, tree, {"PYTHONPATH": imports})


@cache
def _find_python(version: str) -> Path:
    """Return the path of that version of Python.

    PYENV_VERSION makes pyenv's shims answer for a version that is installed but not active.
    """
    command = [f"python{version}", "-c", "import sys; print(sys.executable)"]
    try:
        found = run_on_host(*command, variables={"PYENV_VERSION": version})
    except UserError as error:
        raise Unavailable(f"python{version} is needed on PATH: {error}") from None
    return Path(os.fsdecode(found).strip()).resolve()


def _venv(python: Path, folder: Path, *options: str) -> None:
    run_on_host(python, "-m", "venv", *options, folder)
    for packages in folder.glob("lib/python*/site-packages"):
        (packages / "autocompact-witness.pth").write_text(WITNESS_HOOK)


def _for_build(python: Path, venv: Path, *filled: Path) -> Environment:
    """Return an environment with the task's Python, in which only `filled` can be changed."""
    parts = HostParts("", python, venv, mounts=(python.parent.parent / "include",))
    root = built("roots", "for builds", HostParts("", python, python.parent).fill)
    environment = parts.environment(str(root))
    variables = environment.variables | {"VIRTUAL_ENV": str(venv)}
    return replace(environment, read_write=filled, variables=variables)


def _install(python: Path, packages: list[str], folder: Path) -> None:
    _venv(python, folder)
    if packages:
        script = shell(t"python -m pip install --no-deps -- {packages}")
        build("`pip install`", script, _for_build(python, folder, folder))


def _download(python: Path, venv: Path, release: SourceRelease, folder: Path) -> None:
    """Download a source release, check its hash, and unpack it into the folder.

    The download runs in a sandbox, because pip runs the release's build script even for that.
    """
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        (scratch := Path(name, "download")).mkdir()
        (scratch / "wanted.txt").write_text(f"{release.sdist} --hash=sha256:{release.sha256}\n")
        options = ["--no-deps", "--no-binary", release.sdist.partition("==")[0], "-r", "wanted.txt"]
        script = shell(t"cd {scratch} && python -m pip download {options}")
        build("`pip download`", script, _for_build(python, venv, scratch))
        found = [
            path for path in scratch.glob("*.tar.gz") if _sha256(path) == release.sha256.lower()
        ]
        if not found:
            raise Unavailable(f"{release.sdist} has no .tar.gz file with that `sha256`")
        with tarfile.open(found[0]) as archive:
            archive.extractall(Path(name, "unpacked"), filter="data")
        next(Path(name, "unpacked").iterdir()).rename(folder)


def _sha256(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def _set_up(python: Path, checkout: Checkout, folder: Path) -> None:
    tree, venv = folder / "repository", folder / "venv"
    check_out(checkout, tree)
    _venv(python, venv)
    if checkout.setup:
        script = shell(t"cd {tree} && exec bash -ec {checkout.setup}")
        build("`setup`", script, _for_build(python, venv, tree, venv))


def build(what: str, script: str, environment: Environment) -> None:
    """Run a build script in a sandbox that has a network.

    The script can change nothing on the host but the environment's `read_write` folders.
    """
    settings = package_settings()
    environment = replace(
        environment,
        read_only=(*environment.read_only, *paths_to_mount(settings)),
        variables=environment.variables | settings,
        network=True,
    )
    limits = SandboxConfig(cpus=len(os.sched_getaffinity(0)), memory_gb=host_memory() / 2**31)

    async def run() -> Result:
        async with open_bubblewrap(environment, limits) as sandbox:
            return await sandbox.run(script, _BUILD_SECONDS, 4000, piped=True)

    if (result := asyncio.run(run())).exit_code:
        kind = UserError if "no space left" in result.text.lower() else Unavailable
        raise kind(f"{what} failed: {without_passwords(result.text)[-600:]}")
