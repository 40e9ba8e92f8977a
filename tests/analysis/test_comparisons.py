"""The default budgets, and the words for arms that are not alike."""

import html

import pytest
from hypothesis import given, strategies as st
from support import FIX, SUBMIT, bash, chat_response, task_row, the_arm, write_rows

from autocompact.analysis.budgets import PUBLISHED, spanning
from autocompact.cli import main
from autocompact.report.plots import READING_TITLES

PRICES = "prices.preset=qwen3-coder-30b-a3b"


def fixes_then_submits(path, body):
    return chat_response([bash("ls"), FIX, bash("ls"), SUBMIT][len(body["messages"]) // 2 - 1])


@pytest.fixture
def tasks(tmp_path):
    rows = [task_row(instance_id=f"t{n}") for n in range(6)]
    return f"tasks.source={write_rows(tmp_path / 'six.jsonl', *rows)}"


@given(st.lists(st.floats(1e-6, 1e3), min_size=1))
def test_the_chosen_budgets_span_the_costs(costs):
    budgets = spanning(costs)
    assert budgets[0] < min(costs) and max(costs) <= budgets[-1] and len(budgets) <= 11


def test_the_default_curve_is_not_flat_and_keeps_the_published_budgets(evaluate, tmp_path):
    evaluate(fixes_then_submits, PRICES)
    curve = {at["usd"]: (at["submitted"], at["ungraded"]) for at in the_arm(tmp_path)["budgets"]}
    assert {*PUBLISHED} < curve.keys() and {*curve.values()} == {(0, 0), (1, 0)}


def test_unlike_runs_are_named_as_such(evaluate, tmp_path, tasks):
    evaluate(fixes_then_submits, tasks, PRICES, f"out={tmp_path}/a")
    others = "limits.steps=1", "context.window=9000", "prices={input: 9, output: 9}"
    evaluate(fixes_then_submits, tasks, *others, f"out={tmp_path}/b")
    assert main(["report", str(tmp_path / "a"), str(tmp_path / "b")]) == 0
    page = html.unescape((tmp_path / "a/report.html").read_text())
    top = page[page.index("</header>") : page.index('<h2 id="arms">')]
    assert "the model m, the tasks" in top and "six.jsonl" in top
    assert "differ in context.window, limits.steps, prices" in top and "<td>9000" in top
    assert "no one of them can be credited" in top and "same money" not in page


def test_the_words_name_each_plot_s_reading(evaluate, tasks, capsys):
    evaluate(fixes_then_submits, tasks, PRICES, "arms={whole: {}, short: {limits: {steps: 2}}}")
    lines = [line for line in capsys.readouterr().out.splitlines() if "same money" in line]
    assert [
        title.lower() in line for title, line in zip(READING_TITLES.values(), lines, strict=True)
    ] == [True] * 2
    # The short arm leaves the right files, and never submits.
    assert "behind at 0" not in lines[0] and "ahead at 0" in lines[0]
    assert "behind at 0" in lines[1]


def test_an_error_is_no_loss_in_a_comparison(evaluate, tmp_path, tasks, capsys):
    def answer(path, body):
        sent.append(body["model"])
        return (
            (400, {})
            if sent.count("b") in (1, 2) and sent[-1] == "b"
            else chat_response(FIX, SUBMIT)
        )

    sent = []
    evaluate(answer, tasks, "arms={a: {}, b: {policy: {model: b}}}")
    said = capsys.readouterr().out
    assert "+0.0 (" in said and "on the 4 tasks that both have graded" in said
