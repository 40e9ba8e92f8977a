"""What a trained model came from: the models before it, and the tasks that it was trained on."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from autocompact.config import Config, PolicyConfig
from autocompact.episode import FORMAT_VERSION
from autocompact.errors import UserError
from autocompact.records.examples import find_examples, named_tasks
from autocompact.records.folder import read_episodes, read_manifest
from autocompact.utils.files import BUNDLED, read_json, read_settings, write_json

NAME = "lineage.json"  # In a training run's folder, and in each model that comes from it.


class Lineage(Struct):
    """The names of a model's ancestors, and the tasks that it or they were trained on."""

    format: int = FORMAT_VERSION
    models: set[str] = set()
    tasks: set[str] = set()  # Their ids, in lower case.
    contents: set[str] = set()  # Hashes of statement and fix, which find a task under another id.


def read_lineage(policy: PolicyConfig) -> Lineage:
    """Return the lineage of the policy's model. Its own name is among the `models`."""
    found = Lineage()
    for name in filter(None, (policy.model, policy.base)):
        folder = Path(name).expanduser()
        if (folder / NAME).is_file():
            known = read_json(folder / NAME, Lineage)
        elif folder.name == "model" and (folder.parent / "manifest.json").is_file():
            known = _of_run(folder.parent)
        else:  # The hub's cache names a model two folders above its files.
            known = Lineage(models={(folder.parents[1] if _is_snapshot(folder) else folder).name})
        found.models |= known.models
        found.tasks |= known.tasks
        found.contents |= known.contents
    return found


def record_lineage(config: Config, tasks: Iterable[str], contents: Iterable[str] = ()) -> None:
    """Store, in a training run's folder, what its model will have been trained on."""
    write_json(Path(config.out, NAME), _extended(config, tasks, contents))


def write_lineage(run: Path, model: Path) -> None:
    """Write the run's lineage into a model's folder."""
    write_json(model / NAME, _of_run(run))


def _of_run(run: Path) -> Lineage:
    if (run / NAME).is_file():
        return read_json(run / NAME, Lineage)
    # Release 0.1 stored none, but its episodes or its examples name the tasks.
    config = read_manifest(run).settings()
    tasks = {episode.start.task for episode in read_episodes(run, "train", skim=True)}
    if config.job == "sft":
        with suppress(UserError):
            tasks = named_tasks(find_examples(config.sft.data))
    return _extended(config, tasks)


def _extended(config: Config, tasks: Iterable[str], contents: Iterable[str] = ()) -> Lineage:
    lineage = read_lineage(config.policy)
    lineage.tasks |= {task.lower() for task in tasks}
    lineage.contents |= set(contents)
    return lineage


def _is_snapshot(folder: Path) -> bool:
    return folder.parent.name == "snapshots"


class _Card(Struct, forbid_unknown_fields=True):
    """The sampling settings that a model's makers recommend: a file in configs/sampling/."""

    models: str
    temperature: float
    top_p: float
    request: dict[str, Any] = {}


def apply_model_cards(configs: Sequence[Config]) -> None:
    """Fill in the recommended sampling settings wherever `policy.model_card` asks for them.

    The configs must be in running order, as a stage's model takes the card of its origin.
    """
    origins: dict[Path, PolicyConfig] = {}  # A stage's model may not exist yet.
    for config in configs:
        policy = config.policy
        origin = origins.get(Path(policy.model), policy)
        origins.setdefault(Path(config.out, "model"), origin)
        if not policy.model_card or config.edition == 1 or config.job in ("sft", "grpo"):
            continue
        names = " ".join(read_lineage(origin).models)
        for path in sorted((BUNDLED / "configs/sampling").glob("*.yaml")):
            if re.search((card := read_settings(path, _Card)).models, names, re.IGNORECASE):
                if policy.temperature is None:
                    policy.temperature = card.temperature
                policy.top_p, policy.request = (
                    policy.top_p or card.top_p,
                    card.request | policy.request,
                )
