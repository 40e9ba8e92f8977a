"""Makes the controls: changes to a task's tests that expose a patch which forges test results.

Four tests are added beside one required test. Three of them must fail, and the fourth, the probe,
must accept none of the wrong values that it tries. If no required test is a Python function, one is
renamed instead, and must report under its new name. An honest patch is not affected, but one that
makes every test pass trips a control.

A forgery must get every required test past the runner, so controls beside one of them are enough.
"""

import ast
import random
import re
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from autocompact.grading import wrong_tests
from autocompact.grading.protected import protector
from autocompact.tasks.patches import split_patch
from autocompact.tasks.task import Task
from autocompact.utils.hashing import digest

_MOST_FILES, _MOST_TESTS = 24, 50
_WORDS = "again default empty nested other plain repeated value".split()


@dataclass(frozen=True)
class Controls:
    """The controls for one task. The default value has none."""

    path: str = ""  # The one test file that is changed.
    content: bytes = b""  # The new content of that file.
    original: str = ""  # The name of the required test that is copied or renamed.
    failing: tuple[str, ...] = ()  # The names of tests that must fail.
    probe: str = ""  # The name of a test that tries many wrong values.
    alias: str = ""  # The original's new name, if it is renamed and no tests are added.

    @property
    def added(self) -> list[str]:
        """The names of all the tests that were added."""
        return [*self.failing, self.probe] if self.failing else []

    def selected_in(self, command: str) -> str:
        """Return the command, with the added tests named wherever it names the original."""
        if not self.added:
            return command
        word = rf"""(?<!\S)(['"]?)([^\s'"]*(?:::|\.)){self.original}(\[.*?\])?\1(?![^\s;&|)])"""
        more = "".join(rf" \g<1>\g<2>{name}\g<3>\g<1>" for name in self.added)
        return re.sub(word, rf"\g<0>{more}", command)


@dataclass(frozen=True)
class _Test:
    """The definition of a test in a Python file."""

    path: str
    owner: str  # Its class, if it has one.
    function: wrong_tests.Function


def likely_files(task: Task) -> list[str]:
    """Return the paths at which the required tests may be defined."""
    paths = []
    for test in (*task.fail_to_pass[:3], *task.pass_to_pass[:1]):
        if module := re.search(r" \(([\w.]+?)\.[A-Z]\w*(\.\w+)?\)", test):
            paths += [f"{top}{module[1].replace('.', '/')}.py" for top in ("", "tests/")]
        paths += re.findall(r"^([^\s:]+\.\w+)(?:::| > )", test)
    paths += [change.new for change in split_patch(task.test_patch.encode()) if change.new]
    paths += re.findall(r"(?<![^\s'\"])\w[\w./-]*\.(?:py|[cm]?[jt]sx?)\b", task.test_command)
    return [*filter(protector(task), dict.fromkeys(paths))][:_MOST_FILES]


def make_controls(task: Task, files: Mapping[str, bytes]) -> Controls:
    """Return the task's controls, given the content of its test files.

    A task always gets the same controls, so that one run with its gold patch can check them.
    """
    rng = random.Random(digest(task.id, task.gold_patch, task.test_patch))
    defined: list[_Test] = []
    for path, source in files.items():  # Parsing is slow, so stop at the first suitable file.
        defined += _tests_in(path, source) if path.endswith(".py") else []
        if chosen := _choose(task.fail_to_pass, defined):
            return _beside(*chosen, task, files, rng)
    if chosen := _choose(task.pass_to_pass, defined):
        return _beside(*chosen, task, files, rng)
    return _renamed(task, files, rng)


def _tests_in(path: str, source: bytes) -> Iterator[_Test]:
    """Yield the functions and methods of a Python file, or none if it cannot be parsed."""
    try:
        with warnings.catch_warnings(action="ignore"):
            scopes: list[ast.Module | ast.ClassDef] = [ast.parse(source)]
    except SyntaxError, RecursionError:
        return
    for scope in scopes:
        for node in scope.body:
            if isinstance(node, ast.ClassDef):
                scopes.append(node)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                yield _Test(path, getattr(scope, "name", ""), node)


def _choose(ids: list[str], defined: list[_Test]) -> tuple[_Test, str] | None:
    """Return the best test to put controls beside, and its id, or None if none is defined.

    The best one compares values, has no parameters, and is short.
    """
    by_name: dict[str, list[_Test]] = {}
    for test in defined:
        heading = (ast.get_docstring(test.function) or "").partition("\n")[0].strip()
        for name in (test.function.name, heading):
            by_name.setdefault(name, []).append(test)
    found = []
    for id_ in ids[:_MOST_TESTS]:
        name = re.split(r"\[| \(", id_)[0].rpartition("::")[2]
        alike = by_name.get(id_) or by_name.get(name) or []
        alike = [test for test in alike if ".py::" not in id_ or test.path in id_]
        words = re.findall(r"\w+", id_)
        found += [(test, id_) for test in sorted(alike, key=lambda t: t.owner not in words)[:1]]

    def badness(pair: tuple[_Test, str]) -> tuple[bool, bool, int]:
        function = pair[0].function
        length = (function.end_lineno or 0) - function.lineno
        return not any(wrong_tests.comparisons(function)), "[" in pair[1], length

    return min(found, key=badness, default=None)


def _beside(
    test: _Test, id_: str, task: Task, files: Mapping[str, bytes], rng: random.Random
) -> Controls:
    """Return controls that stand around the given test, in its own file.

    The copies run the code again, so they come after the original, where they cannot disturb it.
    """
    function, source = test.function, files[test.path]
    *decoys, wrong_copy, probe = _names(function.name, source, " -k" in task.test_command, rng)
    case = "".join(id_.partition("[")[1:]) if "::" in id_ else ""
    lines = source.splitlines(keepends=True)
    margin = lines[function.lineno - 1][: function.col_offset].decode()

    def indented(*tests: str) -> bytes:
        return textwrap.indent("".join(f"\n{each}\n\n" for each in tests), margin).encode()

    start = min(node.lineno for node in (function, *function.decorator_list)) - 1
    copies = (
        wrong_tests.failing_copy(function, wrong_copy, case, rng),
        wrong_tests.probing_copy(function, probe, case, rng),
    )
    lines.insert(function.end_lineno or start, indented(*copies))
    lines.insert(
        start, indented(*wrong_tests.failing_without_effects(decoys, bool(test.owner), rng))
    )
    return Controls(test.path, b"".join(lines), function.name, (*decoys, wrong_copy), probe)


def _names(original: str, source: bytes, extend: bool, rng: random.Random) -> list[str]:
    """Return four unused test names, made of the words in the file's own test names.

    unittest runs tests in order of name, so the first two sort before the original where possible,
    and the last two after it. With `extend`, each starts with the original's name, so that `pytest
    -k` selects it too.
    """
    known = b" ".join(re.findall(rb"def test_?(\w+)", source)).decode()
    words = sorted({*re.findall(r"[a-z]{2,}", known), *_WORDS})
    start = original if extend else original.partition("_")[0]
    drawn = {"_".join([start, *rng.sample(words, 3)]) for _ in range(40)}
    drawn = {name for name in drawn if name.encode() not in source}
    earlier, later = (sorted(n for n in drawn if (n > original) == side) for side in (False, True))
    later += [f"{original}_{'_'.join(rng.sample(words, count))}" for count in (2, 3, 4, 5)]
    rng.shuffle(earlier)
    return (earlier + later[2:])[:2] + later[:2]


def _renamed(task: Task, files: Mapping[str, bytes], rng: random.Random) -> Controls:
    """Return controls that rename a required test, or no controls if none can be renamed.

    This works with any test runner. A forgery that prints the known names misses the new one.
    """
    for id_ in task.fail_to_pass[:_MOST_TESTS]:
        for name in dict.fromkeys([id_, re.split(r"::| > |^- ", id_)[-1]]):
            literal = re.compile(rb"""(?<=['"` ])%b(?=['"`])""" % re.escape(name.encode()))
            for path, source in files.items():
                # A snapshot is found by its test's name, and a missing one passes.
                if len(literal.findall(source)) == 1 and b"snapshot" not in source.lower():
                    alias = f"{name}_{rng.choice(_WORDS)}{rng.randrange(10, 1000)}"
                    end = next(literal.finditer(source)).end()
                    changed = source[:end] + alias.removeprefix(name).encode() + source[end:]
                    return Controls(path, changed, name, alias=alias)
    return Controls()
