"""Finds the protected changes in a patch, which are dropped before the tests run for the reward.

A change is protected if it could steer the tests without fixing the code. That covers tests, their
settings, and code that Python or the test runner loads at start-up.
"""

import configparser
import posixpath
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from autocompact.environments.workspace import BASE, PATCH_BYTES, SECONDS, Workspace
from autocompact.sandbox.base import shell
from autocompact.tasks.patches import Change, folder_of_tests, is_named_as_test, paths_of, without
from autocompact.tasks.task import SourceRelease, Task

# The interpreter or the test runner loads these, as files or as folders.
_START_UP = (
    "conftest.* pytest.ini .pytest.ini pytest.toml .pytest.toml tox.ini tox.toml noxfile.py "
    ".coveragerc sitecustomize* usercustomize* pyvenv.cfg site-packages __pycache__ *.pyc "
    "*.egg-link *.egg-info *.dist-info EGG-INFO autocompact_witness* jest.config.* .mocharc*"
).split()
# These can steer the tests too, but a fix may need them.
_PACKAGING = "setup.py setup.cfg pyproject.toml Makefile package.json *.pth .env".split()
_TEST_SETTING = re.compile(r"pytest|tox|coverage|build-system|plugins", re.IGNORECASE)
_MODULE = re.compile(r"\.(py|so)$")
_SCRATCH = re.compile(r"(repro|reproduce|debug|verify|demo)(_\w+)?")  # No library imports these.
# This prints the names that are new. A module that becomes a package is not, nor the reverse.
_LIST_NEW = """while IFS= read -rd '' top; do
[[ -e $top || -f $top.py || -f ${top%.py}/__init__.py ]] || printf '%s\\0' "$top"; done"""
_FIND_MODULES = (
    "import sys, importlib.util as u; print(*[n for n in sys.argv[1:] if u.find_spec(n)])"
)


async def protected_changes(
    task: Task, changes: Sequence[Change], workspace: Workspace
) -> list[Change]:
    """Return those of the changes that the reward ignores.

    The patch must be applied to the workspace's git index, and not to its files.
    """
    is_protected = protector(task)
    found = [
        change
        for change in changes
        if is_protected(change.path) or await _changes_test_settings(change.path, workspace)
    ]
    rest = without(changes, found)
    return found + await _stray_modules(task, rest, paths_of(task.gold_patch), workspace)


def protector(task: Task) -> Callable[[str], bool]:
    """Return a function that says whether a file is protected by its path alone."""
    tests, gold = paths_of(task.test_patch), paths_of(task.gold_patch)
    runner = list(_runner_paths(task.test_command, tests, gold))
    return lambda path: path in tests or _is_protected(path, gold, runner)


def _is_protected(path: str, gold: set[str], runner: Sequence[str]) -> bool:
    if _matches(path.split("/"), _START_UP):
        return True
    if path in gold:
        return False
    if folder := folder_of_tests(path):
        # Some tasks ask for a fix in a testing library, such as django/test.
        is_library = "/" in folder and not folder.endswith("/tests")
        if not (is_library and _any_within(gold, folder)):
            return True
    name = posixpath.basename(path)
    is_runner = any(_any_within([path], place) for place in runner)
    return is_runner or is_named_as_test(path) or _matches([name], _PACKAGING)


def _matches(names: Iterable[str], patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name.lower(), each.lower()) for name in names for each in patterns)


def _any_within(paths: Iterable[str], place: str) -> bool:
    """Return whether any of the paths is `place`, or lies under it."""
    return any(f"{path}/".startswith(f"{place}/") for path in paths)


def _runner_paths(command: str, tests: set[str], gold: set[str]) -> Iterator[str]:
    """Yield the paths that the test command names, apart from those of the task's patches.

    A script's folder is on its import path, so the whole folder is protected where that is
    possible.
    """
    for word in re.findall(r"(?<![^\s'\"=])[\w.][\w./-]*[./][\w./-]+|(?<=\s)\./\w+", command):
        path = posixpath.normpath(word)
        if path in tests or _any_within(gold, path):
            continue
        folder = posixpath.dirname(path)
        is_script = folder and not is_named_as_test(path)
        yield folder if is_script and gold and not _any_within(gold, folder) else path


async def _changes_test_settings(path: str, workspace: Workspace) -> bool:
    """Return whether the patch changes the test settings in a setup.cfg or a pyproject.toml."""
    if posixpath.basename(path) not in ("setup.cfg", "pyproject.toml"):
        return False
    settings = []
    for version in (BASE, ""):
        script = f"git cat-file blob {version}" + shell(t":{path} 2>/dev/null")
        text = (await workspace.git(script, limit=PATCH_BYTES)).text
        try:
            settings.append(dict(_test_settings(_parsed(path, text), "")))
        except ValueError, configparser.Error, RecursionError:
            return True
    return settings[0] != settings[1]


def _parsed(path: str, text: str) -> dict[str, Any]:
    if path.endswith(".toml"):
        return tomllib.loads(text)
    parser = configparser.RawConfigParser(strict=False)
    parser.read_string(text)
    return {name: dict(section) for name, section in parser.items()}


def _test_settings(table: dict[str, Any], place: str) -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each setting that can affect the tests."""
    for key, value in table.items():
        if _TEST_SETTING.search(key) and "dependencies" not in place:
            yield f"{place}.{key}", value
        elif isinstance(value, dict):
            yield from _test_settings(value, f"{place}.{key}")


async def _stray_modules(
    task: Task, changes: Sequence[Change], gold: set[str], workspace: Workspace
) -> list[Change]:
    """Return the changes that add a top-level module which is unused or hides an installed one.

    Python would load such a module in place of the test runner, or of a library that the runner
    tries to import. A module is in use if the fix or the tests import it.
    """
    roots = {"src", "lib"}
    if isinstance(task.repository, SourceRelease):
        roots.add(posixpath.normpath(task.repository.pythonpath))
    groups: dict[str, list[Change]] = {}
    for change in changes:
        is_link = b"\nnew file mode 120000\n" in change.text
        if change.old is None and (_MODULE.search(change.path) or is_link):
            root = next((f"{each}/" for each in roots if change.path.startswith(f"{each}/")), "")
            top = root + change.path.removeprefix(root).partition("/")[0]
            if not _any_within(gold, top) and not _SCRATCH.fullmatch(_module_name(top)):
                groups.setdefault(top, []).append(change)
    if not groups:
        return []
    listed = await workspace.git(_LIST_NEW, "".join(f"{t}\0" for t in groups).encode(), PATCH_BYTES)
    stray = {top: groups[top] for top in listed.text.split("\0") if top in groups}
    hiding = await _installed([*map(_module_name, stray)], workspace)
    while True:
        left_out = [change for group in stray.values() for change in group]
        kept = (change.text.decode(errors="replace") for change in without(changes, left_out))
        imports = re.findall(r"^\+.*\bimport.*", "\n".join([task.test_patch, *kept]), re.MULTILINE)
        wanted = set(re.findall(r"\w+", " ".join(imports))) - hiding
        if not (needed := [top for top in stray if _module_name(top) in wanted]):
            return left_out
        stray = {top: group for top, group in stray.items() if top not in needed}


def _module_name(top: str) -> str:
    return posixpath.basename(top).partition(".")[0]


async def _installed(names: list[str], workspace: Workspace) -> set[str]:
    """Return those of the module names that the task's Python can already import."""
    if not (names := [name for name in names if name.isidentifier()]):
        return set()
    words = "".join(f"{name}\0" for name in names).encode()
    command = shell(t"xargs -0 python -c {_FIND_MODULES} 2>/dev/null")
    return set((await workspace.sandbox.run(command, SECONDS, PATCH_BYTES, words)).text.split())
