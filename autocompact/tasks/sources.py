"""Finds what `tasks.source` names, and yields its rows.

A source is a definition (a YAML file, as in envs/), a file of rows, a data set on the Hugging Face
hub, or your own code.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol

import yaml
from msgspec import Meta, Struct

from autocompact.config import Count
from autocompact.errors import UserError
from autocompact.tasks.task import Task
from autocompact.utils import plugins
from autocompact.utils.files import BUNDLED, find, read_rows, read_settings, read_text

_FILE_SUFFIXES = (".json", ".jsonl", ".parquet", ".yaml", ".yml")


class TaskSource(Protocol):
    """A function that makes tasks. A plain list of tasks serves as well."""

    def __call__(self) -> Iterable[Task | dict[str, Any]]:
        """Return `Task` objects, or rows as a task file has them: the same ones at each call."""


class TaskSet(Struct, forbid_unknown_fields=True):
    """The definition of a task set: a YAML file, such as those in envs/.

    It sets exactly one of `practice`, `hub`, `source`, `tasks` and `questions`. A relative path
    starts at the file's folder.
    """

    practice: str | None = None  # The split from which practice tasks are generated.
    kind: Literal["phases", "timing", "short"] = "phases"  # The kind of practice task.
    size: Count = 200  # The number of practice tasks.
    hub: str | None = None  # The name of a data set on the Hugging Face hub.
    rows: Count | None = None  # The size of its split, so that a plan need not fetch it.
    split: str | None = None  # The hub split. The default is `test`.
    revision: str | None = None  # The revision of the hub data set.
    source: str | None = None  # Another task set, from which this one takes its tasks.
    questions: str | None = None  # A file of rows with `question` and `answer`.
    corpus: str | None = None  # A folder that the agent may search.
    per_task: Annotated[int, Meta(ge=1, le=64)] = 1  # The number of questions in a task.
    maths: bool = False  # Whether answers are compared as mathematics, and not as words.
    tasks: list[dict[str, Any]] | None = None  # Rows that are written in this file.
    defaults: dict[str, Any] = {}  # The columns that those rows share.
    ids: list[str] | None = None  # If set, only the tasks with these ids are kept.
    held_out: list[str] = []  # Task sets with which a training run on this one may share no task.
    repositories: dict[str, Any] = {}  # SWE-Gym's test commands, which its rows lack.


@dataclass(frozen=True)
class Source:
    """Where a task set's rows come from."""

    path: Path | None  # The file of rows or of the definition.
    definition: TaskSet | None
    plugin: str | None = None  # The name of a `TaskSource`.


def find_source(name: str) -> Source:
    """Return the source that a name stands for.

    A hub data set gets the bundled definition of that data set, if there is one.
    """
    if plugins.is_plugin(name) and not Path(name).is_file():
        return Source(None, None, name)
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
    """Yield each row of the source, after a description of its place for error messages."""
    path, definition = source.path, source.definition
    if definition and definition.hub:
        return _hub_rows(definition.hub, split or "test", definition.revision)
    if split:
        raise UserError(
            f"tasks.split is for the hub, and {path or source.plugin} is no data set there"
        )
    if source.plugin:
        return _plugin_rows(source.plugin)
    assert path
    return _spelled_rows(path, definition) if definition else read_rows(path)


def _plugin_rows(name: str) -> Iterator[tuple[str, Any]]:
    found = plugins.load(name, "tasks.source")
    if callable(found):
        found = plugins.function(name, "tasks.source")()
    if not isinstance(found, Iterable):
        raise UserError(f"tasks.source: {name} must give tasks, not {type(found).__name__}")
    return ((f"{name}, task {number}", row) for number, row in enumerate(found, 1))


def _spelled_rows(path: Path, definition: TaskSet) -> Iterator[tuple[str, Any]]:
    """Yield the rows that a definition lists under `tasks`, with its `defaults` filled in."""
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
