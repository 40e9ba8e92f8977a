"""Loads a task set, filters it, and keeps training tasks apart from evaluation tasks."""

import difflib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from autocompact.config import TasksConfig
from autocompact.errors import Unavailable, UserError
from autocompact.tasks.questions import is_question, question_tasks
from autocompact.tasks.rows import OWN_KEYS, task_from_row
from autocompact.tasks.sources import Source, TaskSet, find_source, rows_of
from autocompact.tasks.task import ID_PATTERN, Repository, Task, image_of
from autocompact.utils import plugins
from autocompact.utils.files import read_rows
from autocompact.utils.hashing import digest

_PRACTICE = "autocompact.practice.tasks:GENERATORS"
_MOST_LINKS = 8
_NAMES_SHOWN = 20


def load_tasks(config: TasksConfig) -> list[Task]:
    """Return the tasks of `tasks.source` that pass the filters. It is an error if none does."""
    chain, excluded = _chain(config.source), {name.lower() for name in config.exclude}
    tasks = _unfiltered(config, chain, lambda name: name.lower() in excluded)
    for link in reversed(chain):
        if link.definition and link.definition.ids is not None:
            wanted = [name for name in link.definition.ids if name.lower() not in excluded]
            tasks = _only(tasks, "id", wanted, f"{link.path}: its source")
    tasks = _filtered(tasks, config)
    if not tasks:
        raise UserError(f"{config.source} holds no tasks, or none that the filters leave")
    return tasks


def _unfiltered(
    config: TasksConfig, chain: Sequence[Source], is_excluded: Callable[[str], bool]
) -> list[Task]:
    """Return all the tasks of the chain's last source, apart from the excluded ones."""
    source = chain[-1]
    if source.definition and (split := source.definition.practice):
        size = max(source.definition.size, config.limit or 0, config.stop or 0)
        generate = plugins.load(_PRACTICE, "practice")[source.definition.kind]
        tasks = [generate(split, number) for number in range(size)]
    elif source.definition and source.definition.questions:
        tasks = _questions(source, source.definition)
    else:
        tasks = list(_read(source, _split(config, chain), is_excluded))
    return [task for task in tasks if not is_excluded(task.id)]


def check_excluded(configs: Sequence[TasksConfig]) -> None:
    """Raise `UserError` for a name in `tasks.exclude` that none of these sources has.

    The stages of a recipe share that list, so a name need only be in one of their sources.
    """
    unknown = {name.lower(): name for config in configs for name in config.exclude}

    def strike(name: str) -> bool:
        unknown.pop(name.lower(), None)
        return True

    for config in configs:
        if unknown and config.exclude:
            _unfiltered(config, _chain(config.source), is_excluded=strike)
    if unknown:
        raise UserError(f"tasks.exclude: there is no task {listed(unknown.values())}")


def original_rows(config: TasksConfig, tasks: Iterable[Task]) -> list[Any]:
    """Return the data set's own rows for these tasks."""
    chain, ids = _chain(config.source), {task.id for task in tasks}
    rows = rows_of(chain[-1], _split(config, chain))
    return [row for _, row in rows if isinstance(row, dict) and row.get("instance_id") in ids]


def count_tasks(config: TasksConfig) -> tuple[int, int]:
    """Return the number of tasks, and the number of Docker images that they need.

    If an upper bound on the size of a hub data set is known, it is returned for both, so that the
    data set need not be fetched.
    """
    definition = _chain(config.source)[-1].definition
    if definition and definition.hub:
        rows = None if config.split else definition.rows
        if bounds := list(filter(None, (len(config.ids or ()), config.sample, config.limit, rows))):
            return min(bounds), min(bounds)
    tasks = load_tasks(config)
    return len(tasks), len({digest(t.repository) for t in tasks if image_of(t.repository)})


def is_generated(config: TasksConfig) -> bool:
    """Return whether the tasks are generated practice tasks."""
    definition = _chain(config.source)[-1].definition
    return bool(definition and definition.practice)


def _chain(name: str) -> list[Source]:
    """Return the named source, followed by each source that the one before it refers to."""
    chain = [find_source(name)]
    while (last := chain[-1]).definition and last.definition.source:
        if len(chain) > _MOST_LINKS:
            raise UserError(f"{name}: `source` goes round, or through over {_MOST_LINKS} files")
        chain.append(find_source(_beside(last, last.definition.source)))
    return chain


def _split(config: TasksConfig, chain: Sequence[Source]) -> str | None:
    """Return the hub split that the recipe names, or else the first that the chain names."""
    splits = [config.split, *(link.definition.split for link in chain if link.definition)]
    return next(filter(None, splits), None)


def _beside(source: Source, name: str) -> str:
    """Return the path of the file `name` beside the source's file, or `name` if there is none."""
    path = source.path and source.path.parent / name
    return str(path) if path and path.is_file() else name


def _read(source: Source, split: str | None, is_excluded: Callable[[str], bool]) -> Iterator[Task]:
    """Yield a task for each of the source's rows. An error names the row's place."""
    seen, rows = set[str](), rows_of(source, split)
    # A row from the hub gets no folder, because it must not name a file on this machine.
    from_hub = bool(source.definition and source.definition.hub)
    folder = None if from_hub else source.path.parent if source.path else Path.cwd()
    for place, row in rows:
        if not seen and is_question(row):
            yield from question_tasks(itertools.chain([(place, row)], rows), 1, None, False)
            return
        keys = row.items() if isinstance(row, dict) else ()
        if any(key.lower() == "instance_id" and is_excluded(str(name)) for key, name in keys):
            continue
        try:
            if source.definition and source.definition.tasks and "local_env" not in row:
                _check_keys(row)
            task = _checked(row) if isinstance(row, Task) else task_from_row(row, folder)
        except (msgspec.DecodeError, ValueError, Unavailable) as error:
            raise UserError(f"{place}: {error}") from error
        if task.id in seen:
            raise UserError(f"{place}: {task.id} occurs twice")
        seen.add(task.id)
        yield task


def _checked(task: Task) -> Task:
    """Check a `Task` that the user's own code made, and return it."""
    if not re.match(ID_PATTERN, task.id):
        raise ValueError(f"the id {task.id!r} must be 1 to 150 letters, digits, or any of _.+-")
    if not isinstance(task.repository, Repository.__value__):
        raise ValueError("`repository` must be an Image, a Checkout or InlineFiles")
    return task


def _questions(source: Source, definition: TaskSet) -> list[Task]:
    """Return the tasks of a definition that names a file of questions."""
    assert source.path and definition.questions
    folder = source.path.parent
    file = (folder / Path(definition.questions).expanduser()).resolve()
    corpus = (
        (folder / Path(definition.corpus).expanduser()).resolve() if definition.corpus else None
    )
    if corpus and not corpus.is_dir():
        raise UserError(f"{source.path}: `corpus` must be a folder, and {corpus} is none")
    if corpus and file.is_relative_to(corpus):
        raise UserError(f"{source.path}: the agent could read the answers, as they lie in `corpus`")
    return list(question_tasks(read_rows(file), definition.per_task, corpus, definition.maths))


def _check_keys(row: Iterable[str]) -> None:
    """Raise for an unknown key, which in a row typed into a YAML file is likely a typo."""
    for key in row:
        if key.lower() not in OWN_KEYS:
            [close] = difflib.get_close_matches(key.lower(), OWN_KEYS, n=1, cutoff=0)
            raise ValueError(f"unknown key `{key}`: did you mean `{OWN_KEYS[close]}`?")


def _filtered(tasks: list[Task], config: TasksConfig) -> list[Task]:
    """Apply the filters in order: ids, repos, start and stop, sample, limit, and part."""
    if config.ids:
        tasks = _only(tasks, "id", config.ids, f"tasks.ids: {config.source}")
    if config.repos:
        tasks = _only(tasks, "repo", config.repos, f"tasks.repos: {config.source}")
    tasks = tasks[config.start : config.stop]
    if config.sample and config.sample > len(tasks):
        raise UserError(f"tasks.sample={config.sample}, but there are only {len(tasks)} tasks")
    if config.sample or config.shuffle:
        # Sort by hash, so that the draw is the same in any order of the rows and on any Python.
        drawn = sorted(tasks, key=lambda task: digest(config.sample_seed, task.id))
        tasks = drawn[: config.sample]
    tasks = tasks[: config.limit]
    if config.part == "all":
        return tasks
    training, test = split_tasks(tasks, config.test_share, config, "part")
    return test if config.part == "test" else training


def split_tasks(
    tasks: Sequence[Task], share: float, config: TasksConfig, purpose: str
) -> tuple[list[Task], list[Task]]:
    """Split the tasks in two, and return the rest and then about `share` of them.

    A task's side depends on its id and `purpose` alone, unless `tasks.split_by` is `rank`. Without
    `purpose`, splitting one side of an earlier split would hold out nothing.
    """
    ids = [task.id for task in tasks]
    if config.split_by == "rank":
        chosen = set(sorted(ids, key=digest)[: int(share * len(ids))])
    else:
        chosen = {name for name in ids if int(digest(purpose, name), 16) < share * 16**32}
    return [t for t in tasks if t.id not in chosen], [t for t in tasks if t.id in chosen]


def _only(tasks: list[Task], field: str, values: Iterable[str], holder: str) -> list[Task]:
    """Return the tasks whose `field` is among the values. Each value must match a task."""
    wanted = {value.lower(): value for value in values}
    if missing := wanted.keys() - {getattr(task, field).lower() for task in tasks}:
        raise UserError(f"{holder} has no {listed(wanted[value] for value in missing)}")
    return [task for task in tasks if getattr(task, field).lower() in wanted]


def split_for_grpo(
    tasks: Sequence[Task], config: TasksConfig, eval_share: float
) -> tuple[list[Task], list[Task]]:
    """Return the tasks that GRPO trains on, and those that it evaluates on."""
    return split_tasks(tasks, eval_share, config, "eval")


def held_out_sets(config: TasksConfig) -> Iterator[tuple[str, list[Task]]]:
    """Yield the name and tasks of each set that the recipe or its source keeps out of training."""
    names = list(config.held_out)
    for link in _chain(config.source):
        names += (
            [_beside(link, name) for name in link.definition.held_out] if link.definition else []
        )
    for name in dict.fromkeys(names):
        yield name, load_tasks(TasksConfig(source=name))


def refuse_overlap(training: Sequence[Task], evaluation: Sequence[Task], name: str) -> None:
    """Raise `UserError` if a training task is also in the evaluation set `name`.

    Two tasks are the same if they have the same id, or the same statement and gold patch.
    """
    ids = {task.id.lower() for task in evaluation}
    contents = {*map(content_hash, evaluation)} - {""}
    if shared := [
        task.id for task in training if task.id.lower() in ids or content_hash(task) in contents
    ]:
        raise UserError(
            f"the training set shares {len(shared)} tasks with the evaluation set {name}: "
            f"{', '.join(shared)}. List them in tasks.exclude"
        )


def content_hash(task: Task) -> str:
    """Return a hash of the task's statement and gold patch, or "" if it has no gold patch."""
    return digest(task.statement, task.gold_patch) if task.gold_patch else ""


def listed(names: Iterable[str]) -> str:
    """Return the names, sorted and joined for a message. A long list is cut short."""
    ordered = sorted(names)
    more = f" and {len(ordered) - _NAMES_SHOWN} more" if len(ordered) > _NAMES_SHOWN else ""
    return ", ".join(ordered[:_NAMES_SHOWN]) + more
