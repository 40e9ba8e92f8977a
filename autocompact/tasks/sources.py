"""What `tasks.source` names: a definition in envs/, a file of rows, or a data set on the hub."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from msgspec import Meta, Struct

from autocompact.config import Count
from autocompact.errors import UserError
from autocompact.files import BUNDLED, find, read_rows, read_settings, read_text

_FILE_SUFFIXES = (".json", ".jsonl", ".parquet", ".yaml", ".yml")


class TaskSet(Struct, forbid_unknown_fields=True):
    """A YAML file, as in envs/. It sets one of `practice`, `hub`, `source`, `tasks` and
    `questions`. A relative path starts at this file."""

    practice: str | None = None  # The split of generated tasks.
    kind: Literal["phases", "timing", "short"] = "phases"  # Of those.
    size: Count = 200
    hub: str | None = None
    rows: Count | None = None  # Of the hub split, so that a plan need not fetch it.
    split: str | None = None  # Unset: `test`.
    revision: str | None = None
    source: str | None = None  # Another task set.
    questions: str | None = None  # A file of rows with `question` and `answer`.
    corpus: str | None = None  # A folder that the agent may search.
    per_task: Annotated[int, Meta(ge=1, le=64)] = 1  # Questions.
    maths: bool = False  # Answers are compared as mathematics, and not as words.
    tasks: list[dict[str, Any]] | None = None  # Rows, spelled out.
    defaults: dict[str, Any] = {}  # Columns that they share.
    ids: list[str] | None = None  # Keep only these.
    held_out: list[str] = []  # Task sets with which a training run on this one may share no task.
    repositories: dict[str, Any] = {}  # SWE-Gym's test commands, which its rows lack.


@dataclass(frozen=True)
class Source:
    path: Path | None  # The file of rows or of the definition.
    definition: TaskSet | None


def find_source(name: str) -> Source:
    is_file = name.lower().endswith(_FILE_SUFFIXES) or Path(name).is_file()
    if not is_file and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        bundled = (_definition(path) for path in sorted((BUNDLED / "envs").glob("*.yaml")))
        known = (each for each in bundled if (each.hub or "").lower() == name.lower())
        return Source(None, next(known, TaskSet(hub=name)))
    path = find(name, "envs", ".yaml")
    return Source(path, _definition(path) if path.suffix.lower() in (".yaml", ".yml") else None)


def _definition(path: Path) -> TaskSet:
    found = read_settings(path, TaskSet, guess=False)
    if sum(map(bool, (found.practice, found.hub, found.source, found.tasks, found.questions))) != 1:
        kinds = "`tasks`, `hub`, `source`, `questions` and `practice`"
        raise UserError(f"{path} must set exactly one of {kinds}")
    return found


def rows_of(source: Source, split: str | None) -> Iterator[tuple[str, Any]]:
    """Each row, with its place for error messages."""
    path, definition = source.path, source.definition
    if definition and definition.hub:
        return _hub_rows(definition.hub, split or "test", definition.revision)
    assert path
    if split:
        raise UserError(f"tasks.split is for data sets on the hub, and {path} is a file")
    return _spelled_rows(path, definition) if definition else read_rows(path)


def _spelled_rows(path: Path, definition: TaskSet) -> Iterator[tuple[str, Any]]:
    document: Any = yaml.compose(read_text(path))
    listed = {key.value: value for key, value in document.value}["tasks"]
    for node, row in zip(listed.value, definition.tasks or [], strict=True):
        own = {key.lower() for key in row}
        shared = {key: item for key, item in definition.defaults.items() if key.lower() not in own}
        yield f"{path}, line {node.start_mark.line + 1}", shared | row


def _hub_rows(name: str, split: str, revision: str | None) -> Iterator[tuple[str, Any]]:
    import datasets

    try:
        rows = datasets.load_dataset(name, split=split, revision=revision)
    except Exception as error:  # It raises what its several HTTP and file libraries raise.
        raise UserError(f"the data set {name} cannot be loaded from the hub: {error}") from error
    for number, row in enumerate(rows, 1):
        yield f"{name} ({split}), row {number}", row
