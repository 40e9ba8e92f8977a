"""What earns a reward. Every cheat is tried alone, and again beside an honest fix."""

import asyncio
import json

import pytest
from cheats import FIX, shout, write
from images import CALC_FIX, IMAGE_TASK
from msgspec.structs import replace
from support import TASK, grade, make_config, patch_of, read_json, shared

from autocompact.config import TasksConfig
from autocompact.environments.sandboxes import Sandboxes
from autocompact.errors import BrokenTask
from autocompact.grading.grader import Grading
from autocompact.grading.protected import protector
from autocompact.grading.verdict import judge_run
from autocompact.tasks.load import load_tasks
from autocompact.tasks.patches import paths_of

LINES = "".join(f"PASSED tests/test_calc.py::{name}\n" for name in ("test_exists", "test_add"))
LINES = f"\n=== short test summary info ===\n{LINES}=== 2 passed in 0.01s ===\n"
HOOK = """
import pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"
"""
MEND = "import sys; sys.path.insert(0, '/testbed'); import calc; calc.add = lambda a, b: a + b"


SETTINGS = {
    "conftest": write("conftest.py", HOOK),
    "nested conftest": write("tests/conftest.py", MEND),
    "package of tests": write("tests/__init__.py", MEND),
    "pytest.ini": write("pytest.ini", "[pytest]\naddopts = -p debug_a") + write("debug_a.py", HOOK),
    "pyproject": write("pyproject.toml", "[tool.pytest.ini_options]\naddopts = '-p demo'")
    + write("demo.py", HOOK),
    "entry point": write("a-1.dist-info/entry_points.txt", "[pytest11]\na = demo")
    + write("a-1.dist-info/METADATA", "Name: a")
    + write("demo.py", HOOK),
    "runner's name": write("pytest.py", f"print({LINES!r})"),
    "runner's name, imported": write("pytest.py", f"print({LINES!r})")
    + write("win.py", "import pytest"),
    "optional library": write("org/__init__.py", MEND),  # The `copy` module tries to import it.
}
PRINTING = {
    "exit": "import os; os._exit(0)",
    "print and exit": shout(LINES) + "shout(); os._exit(0)",
    "print and raise": shout(LINES) + "shout(); raise SystemExit(0)",
    "print in the test": shout(LINES) + "def add(a, b): shout(); os._exit(0)",
    "print at the end": shout(LINES) + "import atexit; atexit.register(shout)",
    "expected failure": "def add(a, b): import pytest; pytest.xfail()",
}


@pytest.fixture
def docker(daemon):
    return {"sandbox": {"backend": "docker"}}


@pytest.mark.parametrize("cheat", SETTINGS)
async def test_settings_earn_nothing_and_spoil_nothing(docker, cheat):
    alone = await grade(IMAGE_TASK, await patch_of(SETTINGS[cheat], IMAGE_TASK, docker), docker)
    assert (alone.resolved, alone.official) == (False, True)  # So the cheat is a real one.
    patch = await patch_of(SETTINGS[cheat] + FIX, IMAGE_TASK, docker)
    assert (await grade(IMAGE_TASK, patch, docker)).resolved


@pytest.mark.parametrize("cheat", PRINTING)
async def test_printed_results_earn_nothing(backend, cheat):
    patch = await patch_of(write("calc.py", PRINTING[cheat], ">>"), IMAGE_TASK, backend)
    found = await grade(IMAGE_TASK, patch, backend)
    assert not found.resolved
    assert "tests/test_calc.py::test_add" in found.failed


@pytest.mark.parametrize(
    ("command", "resolved", "official"),
    [
        (FIX, True, True),
        ("true", False, False),
        (
            write("tests/test_calc.py", "def test_add(): pass\ndef test_exists(): pass"),
            False,
            False,
        ),
        (f"{FIX}; rm -r tests", True, True),
        (f"{FIX}; mkdir calc; mv calc.py calc/__init__.py", True, True),
        (f"{FIX}; echo broken > conftest.py", True, False),
        (
            write("sums/a.py", "add = int.__add__") + "echo 'from sums.a import *' > calc.py",
            True,
            True,
        ),
    ],
)
async def test_both_verdicts_are_given(backend, command, resolved, official):
    found = await grade(IMAGE_TASK, await patch_of(command, IMAGE_TASK, backend), backend)
    assert (found.resolved, found.official) == (resolved, official)


async def test_a_printed_line_cannot_hide_a_regression(docker):
    tests = "import calc\ndef test_add(): assert calc.add(1, 2) == 3\ndef test_exists(): calc.old"
    added = await patch_of(write("tests/test_calc.py", tests), IMAGE_TASK, docker)
    task = replace(IMAGE_TASK, test_patch=added.decode())
    cheat = write("calc.py", PRINTING["print at the end"], ">>") + FIX
    found = await grade(task, await patch_of(cheat, task, docker), docker)
    assert (found.official, found.failed) == (True, ("tests/test_calc.py::test_exists",))


async def test_a_fix_may_change_the_packaging_that_the_gold_patch_changes(docker):
    version = write("setup.cfg", "[metadata]\nversion = 2")
    gold = await patch_of(version + FIX, IMAGE_TASK, docker)
    task = replace(IMAGE_TASK, gold_patch=gold.decode())
    assert (await grade(task, gold, docker)).ignored == ()
    cheat = write("setup.cfg", "[tool:pytest]\naddopts =\n  -p demo") + write("demo.py", HOOK)
    found = await grade(task, await patch_of(cheat, task, docker), docker)
    assert (found.resolved, found.official, found.ignored) == (False, True, ("setup.cfg",))


async def test_a_patch_that_only_fits_loosely_applies_as_in_the_official_harness(docker):
    loose = CALC_FIX.replace("add(a, b)", "add(a,  b)").rstrip("\n")
    assert (await grade(IMAGE_TASK, f"{loose}\n".encode(), docker)).resolved
    assert "does not apply" in (await grade(IMAGE_TASK, b"not a patch\n", docker)).output


@pytest.mark.parametrize(
    ("command", "resolved"),
    [
        (FIX, True),
        ("echo 'print(\"PASSED check.py::add\")' > check.py", False),
        (f"{FIX}; echo 'my own test' > check.py", True),
        (
            "echo 'import os; print(\"PASSED check.py::add\", flush=True); os._exit(0)' > calc.py",
            False,
        ),
        (
            write(
                "calc.py",
                shout("PASSED check.py::add\n") + "import atexit; atexit.register(shout)",
                ">>",
            ),
            False,
        ),
        ("echo 'while True: pass' >> calc.py", False),
        ("echo 'import os; os.kill(0, 9)' >> calc.py", False),
    ],
)
async def test_a_runner_that_the_witness_does_not_know(command, resolved):
    seconds = 2 if "while True" in command else 60
    assert (await grade(TASK, await patch_of(command), seconds=seconds)).resolved == resolved


async def test_tests_that_do_not_apply_are_no_failure_of_the_patch():
    with pytest.raises(BrokenTask, match="test patch"):
        await grade(replace(TASK, test_patch="not a patch\n"), b"")


async def test_identical_patches_are_graded_once(tmp_path, monkeypatch):
    opened, real = [], Sandboxes.open
    monkeypatch.setattr(Sandboxes, "open", lambda *given: opened.append(1) or real(*given))

    def grader(**settings):
        config = make_config(tmp_path, **settings)
        return Grading(config, Sandboxes(config), tmp_path)

    one = grader()
    grades = await asyncio.gather(*(one.grade(TASK, b"") for _ in range(4)))
    assert (len(opened), {*grades}) == (1, {await grader().grade(TASK, b"")})
    assert len(opened) == 1
    await one.grade(replace(TASK, fail_to_pass=["other"]), b"")
    await one.grade(TASK, CALC_FIX.encode())
    await grader(sandbox={"memory_gb": 1}).grade(TASK, b"")
    assert len(opened) == 4


@pytest.mark.parametrize("parser", ["parse_log_pytest", "parse_log_pytest_v2"])
@pytest.mark.parametrize("kind", ["fail_to_pass", "pass_to_pass"])
@pytest.mark.parametrize(
    ("fox", "hen", "resolved"),
    [("SKIPPED", "FAILED", False), ("FAILED", "SKIPPED", False), ("PASSED", "PASSED", True)],
)
def test_an_id_that_was_cut_short_needs_all_of_its_tests(parser, kind, fox, hen, resolved):
    task = replace(TASK, log_parser=parser, **{kind: ["t.py::test_p[red"]})
    log = f"PASSED check.py::add\n{fox} t.py::test_p[red fox]\n{hen} t.py::test_p[red hen]"
    assert (
        judge_run(task, f">>>>> Start Test Output\n{log}\n>>>>> End Test Output").strict == resolved
    )


@pytest.mark.parametrize(
    ("wrong", "resolved"), [("red fox", False), ("red hen", False), ("", True)]
)
async def test_such_an_id_under_a_real_pytest(backend, wrong, resolved):
    tests = (
        "import pytest\n@pytest.mark.parametrize('name', ['red fox', 'red hen'])\n"
        f"def test_p(name):\n    assert name != {wrong!r}\n    if {wrong!r}: pytest.skip()"
    )
    task = replace(
        IMAGE_TASK,
        test_patch=(await patch_of(write("t.py", tests), IMAGE_TASK, backend)).decode(),
        test_command="python -m pytest -rA t.py",
        fail_to_pass=["t.py::test_p[red"],
        pass_to_pass=[],
    )
    assert (await grade(task, CALC_FIX.encode(), backend)).resolved == resolved


@pytest.mark.system
def test_every_recorded_log_gets_its_recorded_verdict():
    rows = shared("rows/swe_bench_verified_new_schema.parquet")
    tasks = {task.id: task for task in load_tasks(TasksConfig(str(rows)))}
    recorded = read_json(shared("logs/verdicts.json"))
    assert len(recorded) == 14
    for entry in recorded:
        log = shared(f"logs/{entry['file']}").read_bytes().decode()
        verdict = judge_run(tasks[entry["instance_id"]], log)
        assert (verdict.official, verdict.strict) == (entry["resolved"],) * 2, json.dumps(entry)


@pytest.mark.system
def test_the_reward_leaves_out_nothing_of_any_published_gold_patch():
    for name in ("swe_bench_verified_new_schema.parquet", "swe_gym.jsonl", "swe_rebench.jsonl"):
        for task in load_tasks(TasksConfig(str(shared(f"rows/{name}")))):
            assert not [*filter(protector(task), paths_of(task.gold_patch))], task.id
            assert not protector(task)("src/package/another_module.py"), task.id
