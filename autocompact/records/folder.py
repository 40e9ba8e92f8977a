"""The run folder: its manifest, its lock, and the paths of its episodes."""

import fcntl
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import msgspec
import tenacity

from autocompact.config import Config
from autocompact.config.prompts import Prompts, load_prompts
from autocompact.episode import FORMAT_VERSION, Episode
from autocompact.errors import UserError
from autocompact.records.journal import read_episode
from autocompact.utils.files import read_json, write_json

TRAINING = "train"  # The arm of a training job.
HELD_OUT = "eval-"  # This prefix and a step's number name the arm of an evaluation during GRPO.
# A run that has one of these has results, so its settings are fixed.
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
# A job writes these too, but they do not fix its settings.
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
    "budgets.json",
    "lineage.json",
    "ut.yaml",
    "utco.yaml",
)
_JOURNAL = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.+-]*\.\d+\.jsonl")
_PATHS = ("policy.model", "compressor.model", "context.guideline", "sft.data", "tasks.source")
_NO_PLUGINS: dict[str, Any] = {"agent.tools": [], "agent.loop": None, "grader": None}
_OF_UPDATES = ("grpo.reward", "grpo.loss", "grpo.min_std")
_SAME_FOR_ALL_ARMS = ("grader", "tasks", "tasks.validate", "repeats", "seed")
LIBRARIES = "autocompact transformers torch swebench ray verl deepspeed vllm".split()
# Locking is retried, because `is_live` holds the lock for a moment and must not turn a job away.
_lock = tenacity.retry(
    stop=tenacity.stop_after_attempt(3), wait=tenacity.wait_fixed(0.05), reraise=True
)(fcntl.flock)


class Manifest(msgspec.Struct):
    """The contents of manifest.json, which records the settings that a run was made with."""

    format: int  # The version of the stored format.
    config: dict[str, Any]  # The resolved recipe.
    versions: dict[str, str]  # The installed libraries' versions.
    # For each arm, the values that shape its results, against which a rerun is checked.
    identity: dict[str, dict[str, Any]]
    arms: dict[str, dict[str, Any]] = {}  # Each arm's settings, as it last ran.
    prompts: dict[str, Prompts] = {}  # Each arm's prompts, word for word.
    protocol: str | None = None  # The text of the judge's protocol, in a collection.

    @property
    def is_evaluation(self) -> bool:
        """Whether the stored run is an evaluation, whose arms a report compares."""
        return bool(self.config["job"] == "evaluate")

    def settings(self, arm: str | None = None) -> Config:
        """Return an arm's settings, or the recipe's own if no such arm is stored."""
        return msgspec.convert(self.arms.get(arm or "", self.config), Config)


class Listing[Line](msgspec.Struct):
    """The contents of a JSON file that has one record for each task."""

    format: int
    tasks: list[Line]


def episode_id(arm: str, name: str, member: int) -> str:
    """Return an episode's id in its run, which is `ARM/NAME.MEMBER`."""
    return f"{arm}/{name}.{member}"


def journal_path(run: Path, episode: str) -> Path:
    """Return the path of the journal of the episode with this id."""
    return run / "episodes" / f"{episode}.jsonl"


def discarded_path(run: Path, episode: str) -> Path:
    """Return a new path at which to keep the journal of a discarded attempt."""
    return run / "discarded" / f"{episode.rpartition('/')[2]}.{secrets.token_hex(4)}.jsonl"


def journal_paths(run: Path, arm: str = "*") -> list[Path]:
    """Return the sorted paths of an arm's journals, or by default of all arms' journals.

    Stray files, such as those of a file manager or an editor, are left out.
    """
    paths = (run / "episodes").glob(f"{arm}/*.jsonl")
    return sorted(path for path in paths if _JOURNAL.fullmatch(f"{path.parent.name}/{path.name}"))


def read_episodes(run: Path, arm: str = "*", skim: bool = False) -> Iterator[Episode]:
    """Yield a run's episodes one at a time, so that a run of any size can be read."""
    for path in journal_paths(run, arm):
        episode = read_episode(path, skim)
        # A file whose name is not its episode's id is a copy, and must not count twice.
        if episode and episode.start.id == f"{path.parent.name}/{path.stem}":
            yield episode


def find_episode(run: Path, name: str) -> Episode:
    """Read the episode with this id, or raise `UserError` if the run has none."""
    if not (episode := read_episode(journal_path(run, name))):
        raise UserError(f"no episode {name}: `autocompact show RUN` lists them")
    return episode


def read_manifest(run: Path) -> Manifest:
    """Read a run's manifest, and fill in the settings that an older release did not store."""
    path = run / "manifest.json"
    if not path.is_file():
        raise UserError(f"{run} is not a run folder: it has no manifest.json")
    manifest = read_json(path, Manifest)
    if manifest.format != FORMAT_VERSION:
        raise UserError(f"{path} has format {manifest.format}: upgrade autocompact to read it")
    if "edition" not in manifest.config:
        _migrate(manifest)
    if "agent" not in manifest.config:  # The run predates plug-ins, so it used none.
        for identity in manifest.identity.values():
            identity |= _NO_PLUGINS if "context.strategy" in identity else {}
            identity |= {"grpo.reward": None, "grpo.min_std": None} if "grpo.kl" in identity else {}
    for settings in (manifest.config, *manifest.arms.values()):
        _follow_move(settings, run)
    return manifest


def _follow_move(settings: dict[str, Any], run: Path) -> None:
    """Update the paths of files that moved with the run, such as an earlier stage's model."""
    for section, key in (place.split(".") for place in _PATHS):
        if os.path.isabs(old := settings[section][key]) and not os.path.exists(old):
            new = os.path.abspath(run / os.path.relpath(old, settings["out"]))
            settings[section][key] = new if os.path.exists(new) else old


def _migrate(manifest: Manifest) -> None:
    """Add to a manifest of release 0.1 the settings that describe what that release did."""
    for settings in (manifest.config, *manifest.arms.values()):
        settings["edition"] = 1
        for role in ("policy", "judge", "compressor", "optimizer"):
            if settings[role]["api_key_env"] == "OPENAI_API_KEY":  # This was 0.1's default.
                settings[role]["api_key_env"] = None
    for identity in manifest.identity.values():
        roles = [key.removesuffix(".model") for key in identity if key.endswith(".model")]
        identity |= {f"{role}.request": {} for role in roles} | {"edition": 1}
        identity |= {f"{role}.api": "chat" for role in roles if role != "judge"}
        identity |= {"evaluation.network": False} if identity["job"] == "evaluate" else {}


def stored_edition(runs: Iterable[Path]) -> int | None:
    """Return the edition in which these folders were begun, if any of them was."""
    begun = [run for run in runs if (run / "manifest.json").is_file()]
    return min((read_manifest(run).config["edition"] for run in begun), default=None)


def record_manifest(
    run: Path,
    config: Config,
    identity: dict[str, dict[str, Any]],
    arms: Mapping[str, Config] | None = None,
    protocol: str | None = None,
) -> None:
    """Write the run's manifest.

    Raise `UserError` if the folder holds results that were made under other settings, or holds
    files that are not a run's and would be overwritten.
    """
    stored: dict[str, dict[str, Any]] = {}
    settings = msgspec.to_builtins(arms or {})
    prompts = {arm: load_prompts((arms or {}).get(arm, config)) for arm in identity}
    if not (run / "manifest.json").exists():
        if clash := [name for name in _WRITTEN + _LISTINGS if (run / name).exists()]:
            raise UserError(f"{run} is not a run folder, and its {clash[0]} would be overwritten")
    elif _has_results(run):
        earlier = read_manifest(run)
        stored, settings = earlier.identity, earlier.arms | settings
        prompts = earlier.prompts | prompts
        # While no update is kept, a reward can still be mended.
        if not any((run / name).exists() for name in ("checkpoints", "model")):
            stored = {
                arm: {k: v for k, v in old.items() if k not in _OF_UPDATES}
                for arm, old in stored.items()
            }
    first = next(iter(identity.values()))
    if any(old["job"] != first["job"] for old in stored.values()):
        raise UserError(f"{run} holds another kind of job: choose a new `out`")
    for arm, old in stored.items():
        new = identity.get(arm) or {k: v for k, v in first.items() if k in _SAME_FOR_ALL_ARMS}
        if changed := [key for key in sorted(old.keys() & new.keys()) if _clashes(key, old, new)]:
            changes = "; ".join(f"{key} was {old[key]}, is now {new[key]}" for key in changed)
            raise UserError(f"{run} cannot be resumed ({changes}): choose a new `out`")
    described = msgspec.to_builtins(config), installed_versions()
    manifest = Manifest(FORMAT_VERSION, *described, stored | identity, settings, prompts, protocol)
    write_json(run / "manifest.json", manifest)


def _clashes(key: str, old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Return whether the change to this key forbids resuming the run.

    `repeats` may grow, as that only adds episodes. An optimization is the exception, because its
    steps depend on all episodes.
    """
    if key == "repeats" and old["job"] != "optimize":
        return bool(new[key] < old[key])
    return bool(new[key] != old[key])


def _has_results(run: Path) -> bool:
    """Return whether the run has stored any result. Until it has, its settings may change."""
    others = any((run / name).exists() for name in _WRITTEN if name != "episodes")
    return others or bool(journal_paths(run))


def installed_versions() -> dict[str, str]:
    """Return the version of each of `LIBRARIES` that is installed."""
    versions = {}
    for library in LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library).partition("+")[0]
    return versions


def is_live(run: Path) -> bool:
    """Return whether a job is running in the folder, or in the run that holds it."""
    for lock in (run / ".lock", run.absolute().parent / ".lock"):
        with suppress(FileNotFoundError), lock.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            return False
    return False


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """Hold the run folder's lock, or raise `UserError` if another job holds it.

    The kernel releases the lock however the job ends.
    """
    run.mkdir(parents=True, exist_ok=True)
    with (run / ".lock").open("w") as file:
        try:
            _lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another job is running in {run}") from None
        yield
