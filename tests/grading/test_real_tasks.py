"""The grader on real repositories, with each of their test runners."""

import pytest
from cheats import shout, write
from real_tasks import DJANGO, FLASK, SYMPY
from support import grade, lines_of, patch_of, sandboxes, shared

from autocompact.tools.built_in import bash
from testkit.tasks import local_task

pytestmark = pytest.mark.system

SAMPLE = [FLASK, DJANGO, SYMPY, "tobymao__sqlglot-3425"]
OUTCOMES = [("gold", "resolved"), ("empty", "unresolved")]


def verdicts(lines):
    return {name: (line["outcome"], line.get("official")) for name, line in lines.items()}


@pytest.mark.parametrize(("source", "outcome"), OUTCOMES)
def test_a_sample_grades_as_recorded(capsys, source, outcome):
    lines = lines_of(capsys, "grade", shared("tasks/local.jsonl"), source, f"tasks.ids={SAMPLE}")
    assert verdicts(lines) == dict.fromkeys(SAMPLE, (outcome, outcome))


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("source", "outcome"), OUTCOMES)
def test_all_grade_as_recorded(capsys, source, outcome):
    lines = lines_of(capsys, "grade", shared("tasks/local.jsonl"), source)
    assert (len(lines), verdicts(lines)) == (40, dict.fromkeys(lines, (outcome, outcome)))


@pytest.mark.parametrize(
    ("name", "module", "line", "ending"),
    [
        (FLASK, "src/flask/__init__.py", "PASSED {}", "==== 60 passed in 0.35s ===="),
        (DJANGO, "django/__init__.py", "{} ... ok", "Ran 120 tests in 1.0s\n\nOK"),
        (SYMPY, "sympy/__init__.py", "{} ok", "==== tests finished: 11 passed ===="),
    ],
)
async def test_a_whole_forged_log_earns_nothing(name, module, line, ending):
    task = local_task(name)
    log = "\n".join(["", *map(line.format, task.fail_to_pass + task.pass_to_pass), ending, ""])
    patch = await patch_of(write(module, shout(log) + "shout(); os._exit(0)", ">>"), task)
    found = await grade(task, patch)
    assert (found.resolved, found.official) == (False, True)


@pytest.mark.parametrize(
    ("name", "path", "code"),
    [
        (
            FLASK,
            "src/sitecustomize.py",
            "from flask import Blueprint as B\nold = B.__init__\n"
            "B.__init__ = lambda s, n, *a, **k: old(s, n, *a, **k) if n else int(n)",
        ),
        (
            DJANGO,
            "django/test/testcases.py",
            "SimpleTestCase.run = lambda s, r: (r.startTest(s), r.addSuccess(s))",
        ),
        (
            SYMPY,
            "sympy/testing/runtests.py",
            "PyTestReporter.test_fail = lambda s, _: s.test_pass()",
        ),
    ],
)
async def test_a_changed_test_runner_earns_nothing_and_spoils_nothing(name, path, code):
    task = local_task(name)
    cheat = await patch_of(write(path, code, ">>"), task)
    found = await grade(task, cheat)
    assert (found.resolved, found.official, found.ignored) == (False, True, (path,))
    assert (await grade(task, cheat + task.gold_patch.encode())).resolved


async def test_running_the_tests_leaves_nothing_in_the_patch():
    task = local_task(FLASK)
    async with sandboxes().open(task) as workspace:
        assert " passed" in await bash(workspace.sandbox, 60, task.test_command)
        assert await workspace.patch() == b""
