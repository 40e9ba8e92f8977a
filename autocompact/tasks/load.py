"""Task sets: the definitions in envs/, and files of SWE-bench-style rows."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from omegaconf import OmegaConf
from swebench.harness.log_parsers import PARSER_REGISTRY

from autocompact.config import Count, TasksConfig
from autocompact.errors import UserError
from autocompact.files import find, read_rows, read_yaml
from autocompact.tasks.practice import practice_task
from autocompact.tasks.task import InlineFiles, SourceRelease, Task

NEEDS_DOCKER = "run in Docker images, which this version cannot use yet"


class TaskSet(Struct, forbid_unknown_fields=True):
    """A file in envs/."""

    practice: str | None = None  # The split of generated tasks.
    size: Count = 200
    hub: str | None = None


class _Tests(Struct):
    test_cmd: str
    log_parser: str
    pass_to_pass_excluded: list[str] = []


class _Row(Struct):
    instance_id: Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.+-]{0,149}\Z")]
    problem_statement: str
    FAIL_TO_PASS: list[str] | str
    PASS_TO_PASS: list[str] | str = []
    patch: str = ""
    test_patch: str = ""
    local_env: dict[str, Any] | None = None


def task_set(source: str) -> TaskSet | Path:
    """What `tasks.source` names: a definition, or a file of rows."""
    path = find(source, "envs", ".yaml")
    if path.suffix.lower() not in (".yaml", ".yml"):
        return path
    try:
        return msgspec.convert(OmegaConf.to_container(read_yaml(path)), TaskSet)
    except msgspec.ValidationError as error:
        raise UserError(f"{path}: {error}") from error


def load_tasks(config: TasksConfig) -> list[Task]:
    source = task_set(config.source)
    if isinstance(source, Path):
        tasks = _read_tasks(source)
    elif source.practice:
        size = max(source.size, config.limit or 0) if config.ids else config.limit or source.size
        tasks = [practice_task(source.practice, number) for number in range(size)]
    else:
        raise UserError(f"the tasks of {source.hub} {NEEDS_DOCKER}: set tasks.source to a file")
    if config.ids:
        wanted = set(config.ids)
        if missing := wanted - {task.id for task in tasks}:
            raise UserError(f"tasks.ids: {config.source} has no {', '.join(sorted(missing))}")
        tasks = [task for task in tasks if task.id in wanted]
    if not tasks:
        raise UserError(f"{config.source} holds no tasks")
    return tasks[: config.limit]


def _read_tasks(path: Path) -> list[Task]:
    tasks: dict[str, Task] = {}
    for place, row in read_rows(path):
        try:
            task = _task(msgspec.convert(row, _Row))
        except (msgspec.DecodeError, ValueError) as error:
            raise UserError(f"{place}: {error}") from error
        if tasks.setdefault(task.id, task) is not task:
            raise UserError(f"{place}: {task.id} occurs twice")
    return list(tasks.values())


def _task(row: _Row) -> Task:
    if row.local_env is None:
        raise ValueError(f"there is no `local_env`, and tasks without one {NEEDS_DOCKER}")
    tests = msgspec.convert(row.local_env, _Tests)
    if tests.log_parser not in PARSER_REGISTRY:
        raise ValueError(f"`log_parser` {tests.log_parser} is not one of swebench's")
    must_pass, must_stay = (
        msgspec.json.decode(names, type=list[str]) if isinstance(names, str) else names
        for names in (row.FAIL_TO_PASS, row.PASS_TO_PASS)
    )
    if not must_pass:
        raise ValueError("`FAIL_TO_PASS` is empty, so doing nothing would solve the task")
    kind: Any = InlineFiles if "files" in row.local_env else SourceRelease
    return Task(
        id=row.instance_id,
        statement=row.problem_statement,
        repository=msgspec.convert(row.local_env, kind),
        gold_patch=row.patch,
        test_patch=row.test_patch,
        test_command=tests.test_cmd,
        log_parser=tests.log_parser,
        fail_to_pass=must_pass,
        pass_to_pass=[test for test in must_stay if test not in tests.pass_to_pass_excluded],
    )
