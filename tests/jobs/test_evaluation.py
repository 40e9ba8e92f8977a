"""Evaluations through the command line: the recipes, budgets, gold patches and difficulty."""

import json
import subprocess

import pytest
from real_tasks import recorded_runs
from support import (
    AUTOCOMPACT,
    FIX,
    ROOT,
    SUBMIT,
    SUMMARY,
    bash,
    chat_response,
    read_json,
    task_row,
    write_rows,
)
from wandb_files import wandb_history

from autocompact.cli import main
from autocompact.episode import ToolCall
from autocompact.grading.grader import Grading
from autocompact.records.folder import read_episodes
from autocompact.report.results import read_results

GOLD = "--- a/calc.py\n+++ b/calc.py\n@@ -2 +2 @@\n-    return a - b\n+    return a + b\n"
BREAK = ToolCall("edit", {"path": "calc.py", "old": "a + b", "new": "a * b"})
MEND = ToolCall("edit", {"path": "calc.py", "old": "a * b", "new": "a + b"})
LOOK = bash("cat calc.py")
COURSES = {
    "quick": [FIX, SUBMIT],
    "wavering": [LOOK, FIX, BREAK, LOOK, MEND, LOOK, SUBMIT],
    "spoiling": [FIX, LOOK, LOOK, BREAK, SUBMIT],
    "endless": [LOOK, LOOK, FIX, *[LOOK] * 9],
}
BUDGETS = [0.5, 1, 2.5, 3, 5.5, 7]  # A call costs $1, so some fall exactly on one.


@pytest.fixture
def evaluate(serve, tmp_path):
    """Runs a deterministic policy whose every call costs $1, and gives the summary."""

    def answer(path, body):
        requests.append(body)
        if body["tool_choice"] == "none":
            return 200, chat_response(content=SUMMARY)
        [course] = (steps for name, steps in COURSES.items() if name in str(body["messages"][1]))
        turn = sum(message["role"] == "assistant" for message in body["messages"])
        return 200, chat_response(SUBMIT if body["model"] == "idle" else course[turn])

    def run(name, *overrides, status=0):
        words = ["run", "evaluate", f"out={tmp_path / name}", f"tasks.source={tasks}", *settings]
        assert main([*words, *overrides]) == status
        return status or read_json(tmp_path / name / "summary.json")

    requests = run.requests = []
    labels = dict(zip(COURSES, ["<15 min fix", "1-4 hours", "<15 min fix", ""], strict=True))
    rows = [
        task_row(instance_id=name, problem_statement=name, difficulty=label, patch=GOLD)
        for name, label in labels.items()
    ]
    rows[-1]["patch"] = GOLD.replace("a + b", "0")
    tasks = write_rows(tmp_path / "tasks.jsonl", *rows)
    settings = [f"policy={{backend: chat, model: m, url: '{serve(answer)}'}}", "limits.steps=8"]
    settings += ["prices.output=50000", f"evaluation.budgets={BUDGETS}"]
    return run


def at_budget(run, budget):
    [arm] = read_results(run).measured.values()
    stops = {episode.id: episode.budgets[budget] for episode in arm.episodes}
    return {name: (at.submitted, at.work_tree, at.cost_usd) for name, at in stops.items()}


def as_stopped(run):
    """From the episodes' own grades and costs, with nothing of the code for curves."""
    [arm] = read_results(run).measured.values()
    return {
        e.id: (e.official and e.reason == "submitted", e.official, e.cost_usd) for e in arm.episodes
    }


def test_one_run_gives_what_six_runs_with_real_stops_give(evaluate, tmp_path):
    curve = evaluate("whole")["arms"]["default"]["budgets"]
    assert [at["work_tree"] for at in curve] == [0, 0.5, 0.75, 0.75, 0.75, 0.75]
    assert [at["submitted"] for at in curve] == [0, 0, 0.25, 0.25, 0.25, 0.5]
    told, evaluate.requests[:] = [*evaluate.requests], []
    for budget in BUDGETS:
        evaluate(f"{budget}", f"limits.usd={budget}", "evaluation={budgets: [], gold: false}")
        assert as_stopped(tmp_path / f"{budget}") == at_budget(tmp_path / "whole", budget)
    assert all(request in told for request in evaluate.requests)  # No request shows the budget.


def test_other_budgets_and_prices_call_no_model_and_no_patch_is_graded_twice(
    evaluate, tmp_path, monkeypatch
):
    graded, grade = [], Grading._grade
    monkeypatch.setattr(Grading, "_grade", lambda *given: graded.append(given[1:]) or grade(*given))
    evaluate("run", "evaluation.budgets=[100]", "repeats=2")
    calls = len(evaluate.requests)
    [at] = evaluate("run", "evaluation.budgets=[3]", "repeats=2")["arms"]["default"]["budgets"]
    assert (at["work_tree"], at["ungraded"]) == (0.75, 0)
    arm = evaluate("run", "prices.output=100000", "repeats=2")["arms"]["default"]
    assert [at["work_tree"] for at in arm["budgets"]] == [0, 0, 0.5, 0.5, 0.75, 0.75]
    assert len(evaluate.requests) == calls
    assert len(graded) == len({(task.id, patch) for task, patch in graded}) == 4 + 4 + 4 + 2


def test_figures_beside_the_solve_rate(evaluate, tmp_path, capsys):
    summary = evaluate("run", "arms={busy: {}, idle: {policy: {model: idle}}}")
    busy, [pair] = summary["arms"]["busy"], summary["differences"]
    assert (busy["solved"], busy["solved_strict"], busy["gold_fails"]) == (0.75, 0.75, ["endless"])
    assert (pair["solved"]["mean"], pair["cost_usd"]["mean"]) == (0.75, (2 + 7 + 5 + 8) / 4 - 1)
    bins = summary["difficulty"]["bins"]
    assert [(name, found["arms"]["busy"]["solved"]) for name, found in bins.items()] == [
        ("<15 min fix", 0.5),
        ("1-4 hours", 1),
        ("unlabelled", 1),
    ]
    assert "busy solves 75.0% (21.9 to 98.7) of 4 tasks" in capsys.readouterr().out

    binned = evaluate("next", f"evaluation.difficulty_from={tmp_path}/run")["difficulty"]["bins"]
    assert {name: found["tasks"] for name, found in binned.items()} == {
        "sometimes solved": 3,
        "never solved": 1,
    }
    runs = [f"{tmp_path}/run", f"{tmp_path}/next"]
    assert main(["report", *runs, "--difficulty-from", runs[0]]) == 2
    assert "other than those compared" in capsys.readouterr().err


def test_episodes_that_are_missing_count_as_unsolved_and_are_named(evaluate, tmp_path):
    evaluate("run")
    (tmp_path / "run/episodes/default/quick.0.jsonl").unlink()
    arm = read_results(tmp_path / "run").arms["default"]
    assert (arm["solved"], arm["episodes"], arm["not_run"]) == (0.5, 3, 1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (["prices.output=1"], "prices was"),
        (["arms={other: {}}", "tasks.limit=2"], "tasks was"),
        (["prices.output=0"], "limits.usd needs prices"),
        (["prices.preset=gpt"], "one of the bundled configs/prices"),
        (["evaluation.official=true"], "needs `image` and `eval_script`"),
        (["evaluation.difficulty_from=nowhere"], "not a run folder"),
    ],
)
def test_refusals(evaluate, capsys, change, words):
    evaluate("run", "limits.usd=0.5", "evaluation.gold=false")
    evaluate("run", "limits.usd=0.5", *change, status=2)
    assert words in capsys.readouterr().err


def test_an_arm_that_a_rerun_leaves_out_keeps_its_prices(evaluate):
    evaluate("run", "arms={dear: {prices: {output: 100000}}}", "tasks.limit=1")
    arms = evaluate("run", "arms={cheap: {}}", "tasks.limit=1")["arms"]
    assert {name: arm["cost_usd"] for name, arm in arms.items()} == {"dear": 4, "cheap": 2}


@pytest.mark.system
def test_wandb_gets_the_table_and_the_curves(evaluate, tmp_path):
    evaluate("run")
    (tmp_path / "again.yaml").write_text(
        json.dumps(read_json(tmp_path / "run/manifest.json")["config"])
    )
    command = [ROOT / "tests/isolated.sh", "env", "WANDB_MODE=offline", AUTOCOMPACT, "run"]
    subprocess.run([*command, tmp_path / "again.yaml", "wandb.project=test"], check=True)
    [row] = wandb_history(next((tmp_path / "run/wandb").glob("offline-*/*.wandb")))
    assert (row["default/solved"], row["default/budget_1.work_tree"]) == (0.75, 0.5)
    assert {"arms", "submitted_table", "work_tree_table"} <= row.keys()


def check_both_recipes(replayed, names, backend):
    summary, sizes = replayed("eval_swebench_verified_256k", names, backend, out="256k")
    long = summary["arms"]["default"]
    assert max(size for size, _ in sizes) > 16384 and max(map(sum, sizes)) <= 262144
    assert (long["errors"], long["behaviour"]["forced"], long["gold_fails"]) == (0, 0, [])
    summary, sizes = replayed("eval_swebench_verified_16k", names, backend, out="16k")
    short = summary["arms"]["default"]
    assert 15000 < max(size for size, _ in sizes) <= 16384 and max(map(sum, sizes)) <= 32768
    assert short["behaviour"]["forced"] > 0 and short["errors"] == 0
    assert short["solved"] == long["solved"] > 0  # A replay does not read its context.
    print(backend, len(sizes), max(sizes), short["solved"], short["cost_usd"], long["cost_usd"])


def test_both_recipes_on_a_real_task(replayed):
    check_both_recipes(replayed, ["sphinx-doc__sphinx-8551"], "vllm")


@pytest.mark.slow
@pytest.mark.timeout(5400)
def test_both_recipes_on_all_recorded_runs(replayed):
    check_both_recipes(replayed, [*recorded_runs()], "chat")


@pytest.mark.slow
@pytest.mark.timeout(5400)
def test_the_curve_on_recorded_runs_equals_six_real_stops(replayed, tmp_path):
    """The paper's budgets, at prices under which they bite."""
    names, budgets = [*recorded_runs()][:6], [0.1, 0.25, 0.5, 1, 2, 4]
    given = "eval_swebench_verified_256k", names, "vllm", "prices.preset=gpt-5.5"
    whole, six = replayed(*given, out="whole")[0]["arms"]["default"], 0
    for budget in budgets:
        stops = f"limits.usd={budget}", "evaluation={budgets: [], gold: false}"
        six += replayed(*given, *stops, out=f"{budget}")[0]["arms"]["default"]["cost_usd"]
        real, ours = as_stopped(tmp_path / f"{budget}"), at_budget(tmp_path / "whole", budget)
        assert {name: found[:2] for name, found in real.items()} == {
            name: found[:2] for name, found in ours.items()
        }
        # Commands print times and addresses, so their output varies by a few tokens.
        assert [f[2] for f in real.values()] == pytest.approx([f[2] for f in ours.values()], 0.02)
    print(whole["cost_usd"], six, [(at["submitted"], at["work_tree"]) for at in whole["budgets"]])


def test_the_controls_run_on_the_same_tasks_and_seeds(serve, tmp_path):
    def answer(path, body):
        if body["tool_choice"] == "none":
            return 200, chat_response(content=SUMMARY)
        shown.append(sum(message["role"] == "assistant" for message in body["messages"]))
        return 200, chat_response(LOOK if len(shown) % 6 else SUBMIT)

    shown, tasks = [], write_rows(tmp_path / "tasks.jsonl", task_row())
    words = ["run", "compare_controls", f"out={tmp_path}/run", f"tasks.source={tasks}"]
    policy = f"policy={{backend: chat, model: m, url: '{serve(answer)}'}}"
    assert main([*words, policy, "concurrency=1"]) == 0
    arms = read_json(tmp_path / "run/summary.json")["arms"]
    assert [*arms] == ["learned", "full_history", "threshold", "keep_last_3", "summary_ignored"]
    assert shown[18:24] == [0, 1, 2, 3, 4, 5] and shown[54:60] == [0, 1, 2, 3, 3, 3]
    assert arms["keep_last_3"]["behaviour"]["triggers"] == {"rule": 6}
    assert arms["keep_last_3"]["prices"]["date"]
    seeds = [{e.start.seed for e in read_episodes(tmp_path / "run", arm)} for arm in arms]
    assert len(seeds[0]) == 3 and seeds == seeds[:1] * 5
