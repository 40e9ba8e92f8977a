import pytest
from images import CALC_FIX, CALC_ROW, eval_script
from support import PRACTICE, lines_of, overrides, read_json, task_row, write_rows

from autocompact.cli import main
from autocompact.config import TasksConfig
from autocompact.episode import Grade
from autocompact.grading.grader import Grading
from autocompact.records.folder import read_episodes
from autocompact.tasks.load import load_tasks

POOL = """\
--- /dev/null
+++ b/t.py
@@ -0,0 +1,4 @@
+import os, calc, pytest
+@pytest.mark.skipif(os.environ["OMP_NUM_THREADS"] == "1", reason="one slot")
+def test_pool():
+    assert calc.add(1, 2) == 3
"""


def test_only_tasks_that_are_sound_in_the_training_sandbox_are_kept(backend, tmp_path, capsys):
    pool = {"test_patch": POOL, "test_cmd": "python -m pytest -rA t.py", "PASS_TO_PASS": []}
    rows = {
        "t1": pool | {"FAIL_TO_PASS": ["t.py::test_pool"]},
        "t2": {},
        "passes": {"FAIL_TO_PASS": CALC_ROW["PASS_TO_PASS"]},
        "no-gold": {"patch": ""},
        "bad-tests": {"test_patch": POOL.replace("/dev/null", "a/t.py").replace("-0,0", "-1,1")},
        "no-bash": eval_script("alias_only", "alias_only() { python -m pytest -rA tests; }"),
    }
    listed = (CALC_ROW | {"instance_id": name} | changes for name, changes in rows.items())
    tasks, output = write_rows(tmp_path / "tasks.jsonl", *listed), tmp_path / "valid.yaml"
    words = [*overrides(backend), "--output", output, "sandbox.cpus=1", "retries=0"]
    lines = lines_of(capsys, "validate", tasks, *words, "tasks.validation_repeats=1")
    assert [task.id for task in load_tasks(TasksConfig(str(output)))] == ["t2"]
    assert {name: (line["reason"] or "")[:50] for name, line in lines.items()} == {
        "t1": "the gold patch scores 0: t.py::test_pool did not p",
        "t2": "",
        "passes": "the empty patch scores 1",
        "no-gold": "it has no gold `patch`",
        "bad-tests": "the test patch does not apply: error: corrupt patc",
        "no-bash": "no required test passes through the agent's bash t",
    }


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    rows = task_row(patch=CALC_FIX), task_row(instance_id="unsound", patch="no patch\n")
    return write_rows(tmp_path / "tasks.jsonl", *rows)


def test_a_flaky_task_is_dropped(tasks, capsys, monkeypatch):
    real, golds = Grading.grade, []

    async def fails_once(self, task, patch):
        golds.extend([patch] if patch else [])
        return (
            Grade(False, reason="a did not pass")
            if len(golds) == 3
            else await real(self, task, patch)
        )

    monkeypatch.setattr(Grading, "grade", fails_once)
    [line] = lines_of(capsys, "validate", tasks, "tasks.limit=1", status=2).values()
    assert line["reason"] == "flaky: in run 3, the gold patch scores 0: a did not pass"


@pytest.mark.system
def test_training_validates_first_and_a_resumed_run_keeps_to_that(tasks, tmp_path, monkeypatch):
    words = ["run", "grpo_swegym", *PRACTICE, f"out={tmp_path}/run", f"tasks.source={tasks}"]
    words += ["runtime=local", "policy.backend=local", "grpo={batch_size: 1, group_size: 2}"]
    assert main([*words, "grpo.steps=2"]) == 0
    found = read_json(tmp_path / "run/validation.json")["tasks"]
    assert {line["instance_id"]: line["kept"] for line in found} == {"calc": True, "unsound": False}
    monkeypatch.setattr("autocompact.jobs.admit.validate_all", None)
    assert main([*words, "grpo.steps=3"]) == 0
    assert [episode.start.task for episode in read_episodes(tmp_path / "run")] == ["calc"] * 6
