"""The run folder: its lock, its manifest, and where its episodes lie."""

import fcntl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import msgspec

from autocompact.config import Config
from autocompact.episode import FORMAT_VERSION, Episode
from autocompact.errors import UserError
from autocompact.files import read_json, write_json
from autocompact.journal import read_episode

_WRITTEN = (
    "episodes",
    "checkpoints",
    "model",
    "summary.json",
    "report.html",
    "preds.jsonl",
    "contrast",
    "forks",
)
_LISTINGS = (
    "environments.json",
    "validation.json",
    "examples.json",
    "data",
    "check",
    "judge.jsonl",
    "tasks.json",
    "timing.json",
    "official",
    "adapter",
    "ut.yaml",
    "utco.yaml",
)
_SAME_FOR_ALL_ARMS = ("tasks", "tasks.validate", "repeats", "seed")
LIBRARIES = "autocompact transformers torch swebench ray verl deepspeed vllm".split()


class Manifest(msgspec.Struct):
    format: int
    config: dict[str, Any]
    versions: dict[str, str]
    identity: dict[str, dict[str, Any]]  # For each arm, all that shapes its results.
    arms: dict[str, dict[str, Any]] = {}  # Each one's settings, as it last ran.

    def settings(self, arm: str | None = None) -> Config:
        return msgspec.convert(self.arms.get(arm or "", self.config), Config)


class Listing[Line](msgspec.Struct):
    """A file with a line for each task."""

    format: int
    tasks: list[Line]


def episode_id(arm: str, name: str, member: int) -> str:
    return f"{arm}/{name}.{member}"


def journal_path(run: Path, episode: str) -> Path:
    return run / "episodes" / f"{episode}.jsonl"


def journal_paths(run: Path, arm: str = "*") -> list[Path]:
    return sorted((run / "episodes").glob(f"{arm}/*.jsonl"))


def read_episodes(run: Path, arm: str = "*", skim: bool = False) -> Iterator[Episode]:
    """One at a time, so that a run of any size can be read."""
    return filter(None, (read_episode(path, skim) for path in journal_paths(run, arm)))


def find_episode(run: Path, name: str) -> Episode:
    if not (episode := read_episode(journal_path(run, name))):
        raise UserError(f"no episode {name}: `autocompact show RUN` lists them")
    return episode


def read_manifest(run: Path) -> Manifest:
    path = run / "manifest.json"
    if not path.is_file():
        raise UserError(f"{run} is not a run folder: it has no manifest.json")
    manifest = read_json(path, Manifest)
    if manifest.format != FORMAT_VERSION:
        raise UserError(f"{path} has format {manifest.format}: upgrade autocompact to read it")
    return manifest


def record_manifest(
    run: Path,
    config: Config,
    identity: dict[str, dict[str, Any]],
    arms: Mapping[str, Config] | None = None,
) -> None:
    """Refuses to mix new work with stored work that was made under other settings."""
    stored: dict[str, dict[str, Any]] = {}
    settings = msgspec.to_builtins(arms or {})
    if not (run / "manifest.json").exists():
        if clash := [name for name in _WRITTEN + _LISTINGS if (run / name).exists()]:
            raise UserError(f"{run} is not a run folder, and its {clash[0]} would be overwritten")
    elif any((run / name).exists() for name in _WRITTEN):
        earlier = read_manifest(run)
        stored, settings = earlier.identity, earlier.arms | settings
    first = next(iter(identity.values()))
    if any(old["job"] != first["job"] for old in stored.values()):
        raise UserError(f"{run} holds another kind of job: choose a new `out`")
    for arm, old in stored.items():
        new = identity.get(arm) or {k: v for k, v in first.items() if k in _SAME_FOR_ALL_ARMS}
        if changed := [key for key in sorted(old.keys() & new.keys()) if old[key] != new[key]]:
            changes = "; ".join(f"{key} was {old[key]}, is now {new[key]}" for key in changed)
            raise UserError(f"{run} cannot be resumed ({changes}): choose a new `out`")
    described = msgspec.to_builtins(config), installed_versions()
    write_json(
        run / "manifest.json", Manifest(FORMAT_VERSION, *described, stored | identity, settings)
    )


def installed_versions() -> dict[str, str]:
    versions = {}
    for library in LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library).partition("+")[0]
    return versions


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """The kernel frees the lock however the job ends."""
    run.mkdir(parents=True, exist_ok=True)
    with (run / ".lock").open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another job is running in {run}") from None
        yield
