"""A right fix scores 1 however its runner prints, and every 0 says why."""

import shutil

import pytest
from cheats import shout, write
from images import CALC_FIX, CALC_IMAGE, CALC_ROW, IMAGE_TASK
from msgspec.structs import replace
from support import (
    FIX,
    SUBMIT,
    TASK,
    bash,
    chat_response,
    count_test_runs,
    grade,
    lines_of,
    make_config,
    needs,
    patch_of,
    sandboxes,
    task_row,
    the_arm,
    the_episode,
    write_rows,
)

from autocompact.cli import main
from autocompact.environments.sandboxes import Sandboxes
from autocompact.errors import InfrastructureError
from autocompact.grading.grader import Grading
from autocompact.grading.verdict import judge_run
from autocompact.jobs.sections import mode_of, own_sections
from autocompact.tasks.task import Image, InlineFiles
from autocompact.tools import built_in

PYTEST = IMAGE_TASK.test_command


@pytest.mark.parametrize(
    "command",
    [
        f"{PYTEST} --color=yes",
        f"{PYTEST}; echo done >/dev/stderr",
        f"{PYTEST} | tee /dev/stderr",
        "python -m pytest -q tests",
    ],
)
async def test_a_right_fix_scores_1_however_the_log_is_written(backend, command):
    found = await grade(replace(IMAGE_TASK, test_command=command), CALC_FIX.encode(), backend)
    assert (found.resolved, found.official, found.reason) == (True, True, "")
    assert "\x1b" not in found.output and " passed" in found.output


async def test_the_agent_sees_all_output_in_order_and_plain(backend):
    async with sandboxes(backend).open(IMAGE_TASK) as workspace:
        command = "echo first; echo warning >/dev/stderr; echo more >/dev/stdout; echo last"
        for _ in range(20):
            assert (
                await built_in.bash(workspace.sandbox, 9, command) == "first\nwarning\nmore\nlast\n"
            )
        said = await built_in.bash(workspace.sandbox, 9, "sleep 9 & seq 30000")
        assert said == "".join(f"{number}\n" for number in range(1, 30001))
        assert await built_in.bash(workspace.sandbox, 9, r"printf '\e[1;31mred\e[0m'") == "red"


@pytest.mark.parametrize(
    ("parser", "line", "required", "resolved"),
    [
        ("parse_log_pytest_v2", "XFAIL t.py::test_x - known", "t.py::test_x", True),
        ("parse_log_pytest", "XFAIL t.py::test_x - known", "t.py::test_x - known", True),
        ("parse_log_pytest_v2", "XFAIL t.py::test_x[a - b] - known", "t.py::test_x[a - b]", True),
        ("parse_log_pytest_v2", "PASSED t.py::test_x[a - b]", "t.py::test_x[a - c]", False),
        ("parse_log_tap", "ok 2 - trims", "trims", True),
        ("parse_log_tap", "ok 2 trims # time=3ms", "- trims", True),
        ("parse_log_tap", "ok 2 - trims # SKIP", "trims", False),
        ("parse_log_tap", "not ok 2 - trims", "trims", False),
        ("parse_log_django", "test_x (a.B.test_x) ... ok", "test_x (a.B)", True),
        (
            "parse_log_vitest",
            " \x1b[32m✓\x1b[39m a.js\x1b[2m > \x1b[22mtrims 1ms",
            "a.js > trims",
            True,
        ),
    ],
)
def test_an_id_matches_as_it_is_printed_and_as_it_is_spelled(parser, line, required, resolved):
    task = replace(TASK, log_parser=parser, fail_to_pass=[required])
    verdict = judge_run(task, f">>>>> Start Test Output\n{line}\n>>>>> End Test Output")
    assert (verdict.strict, verdict.official) == (resolved, resolved)


@pytest.mark.system
async def test_node_s_own_runner():
    needs(shutil.which("node", path="/usr/local/bin:/usr/bin"), "node is not installed system-wide")
    tests = (
        "require('node:test')('trims', () => "
        "require('node:assert').equal(require('./a.js')(' x '), 'x'))"
    )
    task = replace(
        TASK,
        repository=InlineFiles({"a.js": "module.exports = (text) => text\n"}),
        test_patch=f"--- /dev/null\n+++ b/a.test.js\n@@ -0,0 +1 @@\n+{tests}\n",
        test_command="node --test-reporter=tap a.test.js",
        log_parser="parse_log_tap",
        fail_to_pass=["trims"],
    )
    forgery = "console.log('ok 1 - tr' + 'ims'); process.exit(0)"
    for code, resolved in [("module.exports = (t) => t.trim() // trims", True), (forgery, False)]:
        found = await grade(task, await patch_of(write("a.js", code), task))
        assert (found.resolved, found.official) == (resolved, True), found.output


def test_grade_and_validate_tell_a_failure_from_a_typo(daemon, tmp_path, capsys):
    typo = CALC_ROW | {"FAIL_TO_PASS": ["tests/test_calc.py::test_ad"]}
    tasks = write_rows(tmp_path / "tasks.jsonl", typo, CALC_ROW | {"instance_id": "sound"})
    lines = lines_of(capsys, "grade", tasks, "empty")
    assert lines["calc"]["never_ran"] == {typo["FAIL_TO_PASS"][0]: "tests/test_calc.py::test_add"}
    assert lines["sound"]["never_ran"] == {}
    assert (
        lines["sound"]["cause"] == "the patch is empty; tests/test_calc.py::test_add did not pass"
    )
    output = tmp_path / "valid.yaml"
    assert main(["validate", str(tasks), "tasks.ids=calc", "--log", f"--output={output}"]) == 2
    said = capsys.readouterr()
    assert "(the nearest that did: tests/test_calc.py::test_add)" in said.out
    assert "test session starts" in said.err and "kept none" in said.err and not output.exists()


async def test_a_test_whose_subtest_fails_did_run(daemon):
    tests = (
        "import calc, unittest\nclass T(unittest.TestCase):\n  def test_add(self):\n"
        "    for b in (0, 2):\n      with self.subTest(): self.assertEqual(calc.add(1, b), 1 + b)"
    )
    task = replace(
        IMAGE_TASK,
        test_patch=(await patch_of(write("test_t.py", tests), IMAGE_TASK)).decode(),
        test_command="python -m unittest -v test_t",
        log_parser="parse_log_django",
        fail_to_pass=["test_add (test_t.T)"],
        pass_to_pass=[],
    )
    found = await grade(task, b"")
    assert (found.failed, found.never_ran) == (("test_add (test_t.T)",), ())
    assert (await grade(task, CALC_FIX.encode())).resolved


def test_a_refused_pass_and_a_task_that_needs_no_fix_are_named(evaluate, tmp_path, capsys):
    free = task_row(instance_id="free", patch=CALC_FIX)
    free["local_env"] = free["local_env"] | {"files": {"calc.py": "add = int.__add__\n"}}
    write_rows(tmp_path / "tasks.jsonl", task_row(patch=CALC_FIX), free)
    forgery = write("calc.py", shout("PASSED check.py::add\n") + "shout(); exit()", ">>")
    assert evaluate([chat_response(bash(forgery), SUBMIT)], "tasks.shuffle=false")[0] == 0
    arm, said = the_arm(tmp_path), capsys.readouterr().out
    assert "default/calc.0" in arm["refused"] and arm["empty_passes"] == ["free"]
    for text in (said, (tmp_path / "run/report.html").read_text()):
        assert "the reward refuses" in text and "pass before any change" in text
    assert main(["show", f"{tmp_path}/run", "default/calc.0"]) == 0
    assert "why the reward is 0\nit is a forgery" in capsys.readouterr().out


def test_a_timeout_is_named_and_a_higher_limit_grades_again(evaluate, tmp_path, capsys):
    slow = chat_response(FIX, bash("echo 'import time; time.sleep(2)' >> calc.py"), SUBMIT)
    assert evaluate([slow], "limits.test_seconds=1")[0] == 0
    assert the_arm(tmp_path)["timed_out"] == ["default/calc.0"]
    assert "a higher limits.test_seconds" in capsys.readouterr().out
    assert "timed out" in the_episode(tmp_path).grade.reason
    assert evaluate([slow], "limits.test_seconds=30") == (0, [])
    assert (the_arm(tmp_path)["solved"], the_arm(tmp_path)["timed_out"]) == (1, [])


@pytest.fixture
async def trainer(tmp_path, monkeypatch):
    """Gives a grader as GRPO has it, after validation has graded the gold patch."""
    monkeypatch.setattr("autocompact.grading.hidden_tests._FLOOR_SECONDS", 2)
    monkeypatch.setattr("autocompact.grading.hidden_tests._TIMES_GOLD", 3)

    async def make(task, settings=None):
        config = make_config(tmp_path, job="grpo", **settings or {})
        first, second = (Grading(config, Sandboxes(config), mode=mode_of(config)) for _ in range(2))
        assert (await first.grade(task, CALC_FIX.encode())).resolved
        return second

    return make


async def test_in_grpo_the_tests_run_once(backend, trainer, monkeypatch):
    grader, runs = await trainer(IMAGE_TASK, backend), count_test_runs(monkeypatch)
    for command, resolved in [("sed -i s/-/+/ calc.py", True), ("sed -i s/-/*/ calc.py", False)]:
        patch = await patch_of(f"{command}; touch test_scratch.py", IMAGE_TASK, backend)
        assert (await grader.grade(IMAGE_TASK, patch)).resolved == resolved
    assert len(runs) == 2


async def test_a_hang_is_0_unless_the_gold_patch_is_slow_too(trainer, monkeypatch):
    task = replace(TASK, gold_patch=CALC_FIX)
    grader, runs = await trainer(task), count_test_runs(monkeypatch)
    hang = await patch_of("echo 'import time; time.sleep(999)' >> calc.py")
    found = await grader.grade(task, hang)
    assert (found.resolved, len(runs)) == (False, 2) and "timed out" in found.reason
    monkeypatch.setattr("autocompact.grading.trial._OFFLINE", "sleep 9")  # A loaded machine.
    with pytest.raises(InfrastructureError, match="with the gold patch they timed out"):
        await grader.grade(task, hang)


async def test_an_offline_reinstall_keeps_the_version(backend):
    """The step does what setuptools does without setuptools_scm."""
    site = "/usr/lib/python3/dist-packages"
    make = "d={0}/calc-{1}.dist-info; mkdir $d; printf 'Name: calc\\nVersion: {1}' >$d/METADATA"
    show = "import importlib.metadata as m; print('it is', m.version('calc'))"
    set_up = ["echo setuptools_scm > pyproject.toml", make.format(site, "1.4")]
    task = replace(
        IMAGE_TASK,
        repository=Image(CALC_IMAGE, set_up),
        reinstall=f"true install; rm -r {site}/calc-1.4.dist-info; {make.format(site, '0.0.0')}",
        test_command=f'python -c "{show}"',
    )
    assert "it is 1.4\n" in (await grade(task, b"", backend)).output


@pytest.mark.parametrize(("job", "has_network"), [("evaluate", True), ("grpo", False)])
async def test_only_an_evaluation_can_grade_with_a_network(backend, daemon, job, has_network):
    settings = backend | {"job": job, "evaluation": {"network": True}}
    if backend["sandbox"]["backend"] == "docker":  # The tests' daemon has no network to give.
        async with sandboxes(backend).open(
            IMAGE_TASK, mode_of(own_sections(make_config("", **settings))).network
        ):
            [container] = daemon.containers()
            assert (container["HostConfig"]["NetworkMode"] != "none") == has_network
        return
    task = replace(IMAGE_TASK, test_command="cat /proc/net/route")
    assert ("tap0" in (await grade(task, b"", settings)).output) == has_network
