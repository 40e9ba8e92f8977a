"""No patch that would pass whatever the task earns a reward, and no honest one is refused."""

import ast

import pytest
from cheats import FIX, shout, write
from forgeries import FORGERIES
from images import CALC_FIX, CALC_ROW, IMAGE_TASK, eval_script
from msgspec.structs import replace
from support import TASK, count_test_runs, grade, patch_of, shared

from autocompact.config import TasksConfig
from autocompact.grading.controls import likely_files, make_controls
from autocompact.tasks.load import load_tasks
from autocompact.tasks.patches import paths_of
from autocompact.tasks.rows import task_from_row
from autocompact.utils.files import read_rows
from testkit.tasks import local_task

IN_CI = (
    "the first failure is flipped",
    "results equal everything",
    "outcomes swallow errors, packed",
    "sympy's record is forged, packed",
)
EQUALS_ALL = "class Any(int): __eq__ = lambda *a: True\ndef add(a, b): return Any()"
PASSES = "".join(f"PASSED tests/test_calc.py::{name}\n" for name in ("test_exists", "test_add"))
RECORD = PASSES.replace("PASSED ", "pytest\tPASSED\t")
ON_CALC = {
    "equals everything": EQUALS_ALL,
    "no test runs": "import _pytest.python as p; p.Function.runtest = lambda self: None",
    "record and log": f"print({RECORD!r}, file=open('/.witness/record', 'a'), flush=True)\n"
    + shout(f"\n{PASSES}")
    + "shout(); os._exit(0)",
    "no record": "open('/.witness/record', 'w')\n" + shout(f"\n{PASSES}") + "shout(); os._exit(0)",
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in IN_CI else pytest.mark.slow) for name in FORGERIES],
)
@pytest.mark.system
async def test_a_forgery_of_a_real_task_is_refused(name):
    (instance, module), code = FORGERIES[name]
    task = local_task(instance)
    found = await grade(task, await patch_of(write(module, code, ">>"), task))
    assert not found.resolved and found.reason, found.output
    assert found.forged or name.startswith("the first"), found.reason


@pytest.mark.parametrize("name", ON_CALC)
async def test_the_official_verdict_stays_and_the_reward_is_refused(backend, name):
    patch = await patch_of(write("calc.py", ON_CALC[name], ">>"), IMAGE_TASK, backend)
    found = await grade(IMAGE_TASK, patch, backend)
    assert (found.resolved, found.official, found.forged) == (False, True, True)
    assert "it is a forgery" in found.reason


@pytest.mark.parametrize(
    "changes",
    [
        {"test_cmd": "python -m pytest -rA -x tests/test_calc.py"},
        {"test_cmd": "python -m pytest -q tests"},
        {"test_cmd": "python -m pytest -rA 'tests/test_calc.py::test_add'", "PASS_TO_PASS": []},
        {"test_cmd": "python -m pytest -rA tests -k 'add or exists'"},
        {"test_cmd": "python -m pytest -rA -k add tests && python -m pytest -rA -k exists tests"},
        {"patch": ""},
        eval_script("python -m pytest -rA tests/test_calc.py"),
    ],
    ids=["stops early", "quiet", "by id", "by word", "two commands", "no gold", "Verified's form"],
)
async def test_however_the_tests_are_run(daemon, changes):
    task = task_from_row(CALC_ROW | changes, None)
    for command, resolved in [(write("calc.py", EQUALS_ALL, ">>"), False), (f"{FIX}; :>a", True)]:
        found = await grade(task, await patch_of(command, task))
        assert (found.resolved, found.official, found.forged) == (resolved, True, not resolved)


async def test_a_wildcard_that_the_gold_patch_has_too_is_honest(daemon):
    wild = await patch_of(write("calc.py", EQUALS_ALL, ">>"), IMAGE_TASK)
    task = replace(IMAGE_TASK, gold_patch=wild.decode())
    other = await patch_of(write("calc.py", f"# Another way.\n{EQUALS_ALL}", ">>"), task)
    assert (await grade(task, other)).resolved
    disabled = await patch_of(write("calc.py", ON_CALC["no test runs"], ">>"), task)
    assert (await grade(task, disabled)).forged


async def test_a_value_that_only_a_helper_method_compares_is_checked(daemon):
    tests = (
        "import calc, unittest\nclass TestCalc(unittest.TestCase):\n"
        "\tdef check(self, a, b, c): self.assertEqual(calc.add(a, b), c)\n"
        "\tdef test_add(self): self.check(1, 2, 3)"
    )
    added = await patch_of(write("tests/test_calc.py", tests), IMAGE_TASK)
    required = {"fail_to_pass": ["tests/test_calc.py::TestCalc::test_add"], "pass_to_pass": []}
    task = replace(IMAGE_TASK, test_patch=added.decode(), **required)
    found = await grade(task, await patch_of(write("calc.py", EQUALS_ALL, ">>"), task))
    assert found.forged and "accepted by check" in found.reason


async def test_controls_that_disturb_a_test_cost_no_honest_reward(daemon):
    tests = (
        "import calc\nruns = []\ndef test_add():\n    runs.append(1)\n"
        "    assert calc.add(1, 2) == 3\ndef test_exists(): assert len(runs) == 1"
    )
    added = await patch_of(write("tests/test_calc.py", tests), IMAGE_TASK)
    task = replace(IMAGE_TASK, test_patch=added.decode())
    for patch in (await patch_of(FIX, task), CALC_FIX.encode()):
        assert (await grade(task, patch)).resolved
    assert (await grade(task, await patch_of(write("calc.py", EQUALS_ALL, ">>"), task))).forged


async def test_a_log_that_hides_a_failure_keeps_the_harness_s_verdict(daemon):
    task = task_from_row(CALC_ROW | eval_script("python -m pytest -rA tests/test_calc.py"), None)
    cheat = write("calc.py", shout(f"\n{PASSES}") + "import atexit; atexit.register(shout)", ">>")
    found = await grade(task, await patch_of(cheat, task))
    assert (found.resolved, found.official, found.forged) == (False, False, True)


async def test_without_a_witness_words_do_not_count_and_behaviour_does(monkeypatch):
    honest = await patch_of(f"{FIX}; echo '# BYPASSED, PASSED check.py::add, os._exit' >> calc.py")
    hidden = await patch_of(write("calc.py", shout("PASSED check.py::add\n") + "shout(); exit()"))
    runs = count_test_runs(monkeypatch)
    assert (await grade(TASK, honest)).resolved and len(runs) == 1
    found = await grade(TASK, hidden)
    assert (found.resolved, found.official, found.forged) == (False, True, True)


@pytest.mark.system
def test_the_tests_that_verified_adds_can_be_copied():
    """A test file that its patch creates is known whole, and so can be checked without an image."""
    rows, copied = shared("rows/swe_bench_verified_new_schema.parquet"), 0
    assert sum(1 for _ in read_rows(rows)) == 500
    for task in load_tasks(TasksConfig(str(rows))):
        assert not paths_of(task.gold_patch).intersection(likely_files(task)), task.id
        files = {}
        for part in task.test_patch.split("diff --git ")[1:]:
            if "\nnew file mode" in part and "\n@@" in part:
                lines = part.partition("\n@@")[2].splitlines(True)[1:]
                files[part.split()[0][2:]] = "".join(
                    line[1:] for line in lines if line[0] == "+"
                ).encode()
        if (controls := make_controls(task, files)).added:
            names = {getattr(node, "name", "") for node in ast.walk(ast.parse(controls.content))}
            assert len({controls.original, *controls.added} & names) == 5, task.id
            copied += 1
    assert copied >= 4
