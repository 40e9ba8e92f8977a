"""Turns one row of a data set into a `Task`, whichever of the known schemas it has.

To support another data set, add a struct for its columns, a function that reads them, and a branch
in `_schema`.
"""

import re
import shlex
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from autocompact.tasks import git_source
from autocompact.tasks.official import END, PARSERS, START, constants
from autocompact.tasks.patches import split_patch
from autocompact.tasks.task import (
    ID_PATTERN,
    Checkout,
    Image,
    InlineFiles,
    PythonVersion,
    SourceRelease,
    Task,
)
from autocompact.utils.files import BUNDLED, read_text

type ImageName = Annotated[str, Meta(pattern=r"^(?!.*(//|-/))[A-Za-z0-9][A-Za-z0-9_.:/@-]*\Z")]
type Text = Annotated[str, Meta(pattern=r"^\s*[^\s\x00][^\x00]*\Z")]
type Fields = dict[str, Any]  # A row's columns, or the fields of a `Task`, by name.


class _Row(Struct, kw_only=True):
    """The columns that every schema has."""

    instance_id: Annotated[str, Meta(pattern=ID_PATTERN)]
    problem_statement: str
    FAIL_TO_PASS: list[str] | str
    PASS_TO_PASS: list[str] | str = []
    patch: str = ""
    test_patch: str = ""
    repo: str = ""
    difficulty: str | int | float = ""


class _LocalTests(Struct):
    test_cmd: Text
    log_parser: str
    pass_to_pass_excluded: list[str] = []


class _Verified(Struct):
    image: ImageName
    eval_script: Text
    log_parser: str
    eval_type: Literal["pass_and_fail"]


class _InstallConfig(Struct):
    test_cmd: Text
    log_parser: str
    install: str | None = None
    eval_commands: list[str] | None = None


class _Rebench(Struct):
    install_config: _InstallConfig
    docker_image: ImageName | None = None


class GymRepository(Struct, forbid_unknown_fields=True):
    """How to test a repository of SWE-Gym: an entry of `repositories` in envs/swe_gym.yaml."""

    test_cmd: str
    test_cmd_by_version: dict[str, str] = {}
    selects_cases: bool = False
    log_parser: str = "parse_log_pytest"
    install: str = ""
    exports: list[str] = []


class _Own(Struct):
    test_cmd: Text
    log_parser: str = "parse_log_pytest"
    image: ImageName | None = None
    source: Text | None = None
    base_commit: str | None = None
    fix_commit: str | None = None
    python: PythonVersion = "3"
    setup: str | list[str] = ""
    reinstall: str = ""


OWN_KEYS = {key.lower(): key for key in (*_Row.__struct_fields__, *_Own.__struct_fields__)}


def task_from_row(columns: Any, folder: Path | None) -> Task:
    """Return the task that a row describes, or raise a `ValueError` that names the faulty field.

    Relative paths in the row start at `folder`, which is None for a row from the hub.
    """
    if isinstance(columns, dict):  # In a table, a row has the other rows' columns as nulls.
        given = [(key, value) for key, value in columns.items() if value is not None]
        columns = {OWN_KEYS.get(key.lower(), key): value for key, value in given}
        if len(columns) < len(given):
            raise ValueError("two of its keys differ only in letter case")
        if "F2P" in columns:
            raise ValueError("`F2P` marks a row of SWE-PolyBench, which is not supported yet")
    row = msgspec.convert(columns, _Row)
    fields: Fields = {
        "id": row.instance_id,
        "statement": row.problem_statement,
        "repo": row.repo,
        "difficulty": str(row.difficulty),
        "gold_patch": row.patch,
        "test_patch": row.test_patch,
        "fail_to_pass": _names(row, "FAIL_TO_PASS"),
        "pass_to_pass": _names(row, "PASS_TO_PASS"),
    }
    task = Task(**fields | _schema(row, columns)(row, columns | {"folder": folder}))
    if task.log_parser not in PARSERS:
        raise ValueError(f"`log_parser` {task.log_parser} is not one of swebench's")
    if not task.fail_to_pass:
        raise ValueError("`FAIL_TO_PASS` is empty, so doing nothing would solve the task")
    return task


def _schema(row: _Row, columns: Fields) -> Callable[[_Row, Fields], Fields]:
    """Return the function that reads this row's schema, which its columns reveal."""
    marks = {"local_env": _local, "eval_script": _verified, "install_config": _rebench}
    for column, read in (marks | {"test_cmd": _own}).items():
        if column in columns:
            return read
    if row.repo.lower() in _gym_repositories():
        return _gym
    if "environment_setup_commit" in columns:
        raise ValueError(
            "there is no `image` or `eval_script`, as in older copies of SWE-bench: use the data "
            "set SWE-bench/SWE-bench_Verified (tasks.source=swe_bench_verified)"
        )
    raise ValueError(
        "nothing says how to run the tests: there is no `test_cmd`, `local_env`, `eval_script` or "
        "`install_config`, and `repo` is not one of SWE-Gym's"
    )


def _names(row: _Row, column: str) -> list[str]:
    """Return the test names in a column, which holds a list, JSON, or one name on each line."""
    names = getattr(row, column)
    if isinstance(names, str) and not names.lstrip().startswith("["):
        return [line.strip() for line in names.splitlines() if line.strip()]
    try:
        return msgspec.json.decode(names, type=list[str]) if isinstance(names, str) else names
    except msgspec.DecodeError as error:
        raise ValueError(f"`{column}` must be a list of test names: {error}") from error


def _local(row: _Row, columns: Fields) -> Fields:
    """Read a row with `local_env`, which needs no image: a source release, or inline files."""
    try:
        tests = msgspec.convert(columns["local_env"], _LocalTests)
        # Only `files` is taken, because a row must not ask for a folder of this machine.
        if "files" in (given := columns["local_env"]):
            repository: Any = msgspec.convert({"files": given["files"]}, InlineFiles)
        else:
            repository = msgspec.convert(given, SourceRelease)
    except msgspec.ValidationError as error:
        raise ValueError(f"`local_env`: {error}") from error
    kept = [test for test in _names(row, "PASS_TO_PASS") if test not in tests.pass_to_pass_excluded]
    return {
        "repository": repository,
        "test_command": tests.test_cmd,
        "log_parser": tests.log_parser,
        "pass_to_pass": kept,
    }


def _verified(row: _Row, columns: Fields) -> Fields:
    """Read a row of SWE-bench Verified, which has an image and a script that runs the tests."""
    given = msgspec.convert(columns, _Verified)
    pattern = rf"^[^\n]*{START}'?\n(.+?)\n[^\n]*{END}"
    if not (command := re.search(pattern, given.eval_script, re.MULTILINE | re.DOTALL)):
        raise ValueError("`eval_script` does not mark where its test command starts and ends")
    # The agent needs the script's locale too: without it, older Djangos cannot run their tests.
    opening = given.eval_script[: command.start()].partition("\ngit apply")[0]
    exports = re.findall(r"^(?:export .*|.*\blocale-gen)$", opening, re.MULTILINE)
    return {
        "repository": Image(_tagged(given.image), exports),
        "test_command": command[1],
        "log_parser": given.log_parser,
        "eval_script": given.eval_script,
    }


def _rebench(row: _Row, columns: Fields) -> Fields:
    """Read a row of SWE-rebench, which has an image and an `install_config`."""
    given = msgspec.convert(columns, _Rebench)
    if not given.docker_image:
        raise ValueError("`docker_image` is empty: only SWE-rebench's `filtered` split has images")
    config, steps = given.install_config, given.install_config.eval_commands or []
    exports = [step for step in steps if step.startswith("export ")]
    return {
        "repository": Image(_tagged(given.docker_image), exports),
        "test_command": f"{config.test_cmd} {_test_files(row)}",
        "log_parser": config.log_parser,
        "reinstall": "\n".join([*steps, config.install or ""]),
    }


def _gym(row: _Row, columns: Fields) -> Fields:
    """Read a row of SWE-Gym, whose test command comes from envs/swe_gym.yaml."""
    known = _gym_repositories()[row.repo.lower()]
    command = known.test_cmd_by_version.get(str(columns.get("version")), known.test_cmd)
    cases = shlex.quote(" or ".join(re.findall(r"\[case ([^\]]+)\]", row.test_patch)))
    image = f"xingyaoww/sweb.eval.x86_64.{row.instance_id.lower().replace('__', '_s_')}:latest"
    return {
        "repository": Image(image, known.exports),
        "test_command": f"{command} {cases if known.selects_cases else _test_files(row)}",
        "log_parser": known.log_parser,
        "reinstall": known.install,
    }


def _own(row: _Row, columns: Fields) -> Fields:
    """Read a row in our own schema, which has a `test_cmd`, and a git `source` or an `image`."""
    given = msgspec.convert(columns, _Own)
    fields: Fields = {
        "test_command": given.test_cmd,
        "log_parser": given.log_parser,
        "reinstall": given.reinstall,
    }
    if not (source := given.source):
        if not given.image or given.setup or given.fix_commit:
            raise ValueError("`source` is missing: only a ready `image` can stand in for it")
        return fields | {"repository": Image(_tagged(given.image))}
    if not columns["folder"] and not source.startswith(("https://", "http://")):
        raise ValueError("`source` must be a web address, as the row comes from the hub")
    if not git_source.is_remote(source):
        source = str((columns["folder"] / Path(source).expanduser()).resolve())
    elif re.match(r"https?://[^/]*@", source):
        raise ValueError("`source` may hold no password: give it to git's credential helper")
    fix = given.fix_commit and _commit(source, given.fix_commit, "fix_commit")
    base = _commit(source, given.base_commit or (f"{fix}^" if fix else "HEAD"), "base_commit")
    if fix:
        git_source.check_ancestor(source, base, fix)
        gold, tests = git_source.fix_and_tests(source, base, fix)
        fields |= {"gold_patch": row.patch or gold, "test_patch": row.test_patch or tests}
    setup = given.setup if isinstance(given.setup, str) else "\n".join(given.setup)
    image = given.image and _tagged(given.image)
    return fields | {"repository": Checkout(source, base, setup, image, given.python)}


def _commit(source: str, revision: str, column: str) -> str:
    try:
        return git_source.resolve(source, revision)
    except ValueError as error:
        raise ValueError(f"`{column}`: {error}") from error


def _tagged(image: str) -> str:
    return image if ":" in image.rpartition("/")[2] else f"{image}:latest"


def _test_files(row: _Row) -> str:
    """Return the files that the test patch writes, apart from data files, as shell arguments."""
    paths = (change.new for change in split_patch(row.test_patch.encode()))
    return shlex.join(
        path for path in paths if path and not path.endswith(tuple(constants.NON_TEST_EXTS))
    )


@cache
def _gym_repositories() -> dict[str, GymRepository]:
    table = msgspec.yaml.decode(read_text(BUNDLED / "envs/swe_gym.yaml"))["repositories"]
    return msgspec.convert(table, dict[str, GymRepository])
