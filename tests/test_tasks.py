import asyncio
import json

import pytest
from msgspec.structs import replace
from support import TASK, read_lines, shared, task_row, write_rows

from autocompact.agent.tools import bash
from autocompact.cli import main
from autocompact.config import TasksConfig
from autocompact.errors import InfrastructureError, UserError
from autocompact.tasks import grader
from autocompact.tasks.grader import Grader, is_resolved
from autocompact.tasks.load import load_tasks
from autocompact.tasks.workspace import open_workspace


async def patch_of(command, task=TASK):
    async with open_workspace(task) as workspace:
        await bash(workspace.sandbox, 30, command)
        return await workspace.patch()


@pytest.mark.parametrize(
    ("command", "resolved"),
    [
        ("sed -i s/-/+/ calc.py", True),
        ("true", False),
        ("echo 'print(\"PASSED check.py::add\")' > check.py", False),
        ("sed -i s/-/+/ calc.py; echo 'my own test' > check.py", True),
        ("echo 'import os; os._exit(0)' >> calc.py", False),
        ("echo 'while True: pass' >> calc.py", False),
    ],
)
async def test_the_task_s_own_tests_decide(command, resolved):
    assert (await Grader(timeout=2).grade(TASK, await patch_of(command))).resolved == resolved


async def test_a_bad_patch_is_unresolved_and_a_bad_test_patch_is_an_error():
    assert "does not apply" in (await Grader(5).grade(TASK, b"not a patch\n")).output
    with pytest.raises(InfrastructureError, match="test patch"):
        await Grader(5).grade(replace(TASK, test_patch="not a patch\n"), b"")


async def test_identical_patches_are_graded_once(monkeypatch):
    opened, real, one = [], grader.open_repository, Grader(5)
    monkeypatch.setattr(grader, "open_repository", lambda task: opened.append(task) or real(task))
    grades = await asyncio.gather(*(one.grade(TASK, b"") for _ in range(4)))
    assert (len(opened), len(set(grades))) == (1, 1)


@pytest.mark.parametrize(
    ("fox", "hen", "resolved"),
    [("SKIPPED", "FAILED", False), ("FAILED", "SKIPPED", False), ("PASSED", "PASSED", True)],
)
def test_an_id_that_was_cut_short_needs_all_of_its_tests(fox, hen, resolved):
    task = replace(TASK, pass_to_pass=["t.py::p[red"])
    statuses = {"check.py::add": "PASSED", "t.py::p[red fox]": fox, "t.py::p[red hen]": hen}
    assert is_resolved(task, statuses) == resolved


@pytest.mark.parametrize(("source", "outcome"), [("gold", "resolved"), ("empty", "unresolved")])
def test_real_tasks_grade_as_recorded(tmp_path, capsys, source, outcome):
    ids = {"pallets__flask-5014", "tobymao__sqlglot-3425"}
    rows = [row for row in read_lines(shared("tasks/local.jsonl")) if row["instance_id"] in ids]
    assert main(["grade", str(write_rows(tmp_path / "tasks.jsonl", *rows)), source]) == 0
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    assert {line["instance_id"]: line["outcome"] for line in lines} == dict.fromkeys(ids, outcome)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("source", "outcome"), [("gold", "resolved"), ("empty", "unresolved")])
def test_all_real_tasks_grade_as_recorded(capsys, source, outcome):
    assert main(["grade", str(shared("tasks/local.jsonl")), source]) == 0
    lines = [*map(json.loads, capsys.readouterr().out.splitlines())]
    assert (len(lines), [line for line in lines if line["outcome"] != outcome]) == (40, [])


async def test_running_a_real_task_s_tests_leaves_nothing_in_the_patch():
    [task] = load_tasks(TasksConfig(str(shared("tasks/local.jsonl")), ["pallets__flask-5014"]))
    async with open_workspace(task) as workspace:
        assert " passed" in await bash(workspace.sandbox, 60, task.test_command)
        assert await workspace.patch() == b""


async def test_practice_tasks_are_solvable_and_evaluation_s_are_unseen():
    test, train = (load_tasks(TasksConfig(name)) for name in ("practice", "practice_train"))
    assert not {task.gold_patch for task in test} & {task.gold_patch for task in train}
    for task in test[:10]:
        grades = [await Grader(5).grade(task, patch) for patch in (task.gold_patch.encode(), b"")]
        assert [grade.resolved for grade in grades] == [True, False]


def test_a_file_as_windows_saves_it_gives_the_same_tasks(tmp_path):
    path = tmp_path / "tasks.jsonl"
    path.write_bytes(b"\xef\xbb\xbf\r\n" + json.dumps(task_row()).encode() + b"\r\n\r\n")
    assert load_tasks(TasksConfig(str(path))) == [TASK]


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({}, "calc occurs twice"),
        ({"instance_id": "../x"}, "instance_id"),
        ({"FAIL_TO_PASS": "[]"}, "FAIL_TO_PASS"),
        ({"problem_statement": None}, "problem_statement"),
        ({"local_env": None}, "local_env"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_field(tmp_path, changes, fault):
    path = write_rows(tmp_path / "tasks.jsonl", task_row(), task_row(**changes))
    with pytest.raises(UserError, match=rf"tasks\.jsonl, line 2: .*{fault}"):
        load_tasks(TasksConfig(str(path)))
