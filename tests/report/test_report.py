"""The report in real Chromium, and its exports."""

import csv
import shutil
from xml.etree import ElementTree

import pytest
from support import (
    COMPACT,
    FIX,
    PRACTICE,
    SUBMIT,
    SUMMARY,
    bash,
    chat_response,
    read_lines,
    serving,
    task_row,
    token_weights,
    weigh,
    write_rows,
)

from autocompact.cli import main
from autocompact.episode import ToolCall
from autocompact.records.folder import read_episodes
from autocompact.report import episode_store
from testkit.browser import chromium, open_page

MARKUP = "</script><!--<img src=x onerror=alert(1)><script>alert(2)</script>&amp;"
FORMULA = "=1+cmd|<b>"


def expect(locator):
    """Playwright's `expect`, imported late because the default tier lacks Playwright."""
    from playwright import sync_api

    return sync_api.expect(locator)


@pytest.fixture
def browser():
    """For one test, since no job can start an event loop while Playwright's runs."""
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two evaluations, with markup in everything that a task, a model or a user can write."""

    def answer(path, body):
        if body["tool_choice"] == "none":
            return 200, chat_response(content=f"{SUMMARY} {MARKUP}")
        steps = [bash(f"echo 'needle {MARKUP}'"), bash("ls"), COMPACT]
        if SUMMARY in body["messages"][-1]["content"] or body["model"] == "idle":
            note = ToolCall("edit", {"path": "note", "old": "", "new": MARKUP})
            return 200, chat_response(*([] if body["model"] == "idle" else [FIX]), note, SUBMIT)
        size = 500 * len(body["messages"])
        text = f"<think>{MARKUP}</think>{MARKUP}"
        return 200, chat_response(steps[size // 1000 - 1], content=text, prompt_tokens=size)

    folder = tmp_path_factory.mktemp("runs")
    rows = [task_row(instance_id=n, problem_statement=MARKUP, difficulty=MARKUP) for n in "ab"]
    rows[0]["local_env"]["test_cmd"] += f"; echo '{MARKUP}'"
    words = ["run", "evaluate", f"tasks.source={write_rows(folder / 'tasks.jsonl', *rows)}"]
    words += [f"prices={{input: 100, source: '{FORMULA}'}}", "context.keep_turns=1"]
    with serving(answer) as url:
        for model in ("busy", "idle"):
            policy = f"policy={{backend: chat, model: {model}, url: '{url}'}}"
            assert main([*words, policy, f"out={folder / model}"]) == 0
    return [str(folder / "busy"), str((folder / "idle").rename(folder / FORMULA))]


@pytest.fixture(scope="module")
def report(runs, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "both.html"
    assert main(["report", *runs, "--output", str(path)]) == 0
    return path


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    run = tmp_path_factory.mktemp("training")
    words = ["run", "evaluate", "job=grpo", *PRACTICE, f"out={run}"]
    assert main([*words, "grpo={steps: 2, batch_size: 6, group_size: 4}"]) == 0
    return run


@pytest.mark.parametrize("width", [1366, 375])
def test_the_page_works_offline_and_markup_stays_text(report, browser, width):
    page = open_page(browser, report, width)
    expect(page.locator("figure svg")).to_have_count(4)
    expect(page.locator(".answer")).to_contain_text("busy solves 100.0%")
    page.locator("#list a").first.click()
    page.get_by_label("Compare with").select_option(index=1)
    expect(page.locator("article svg")).to_have_count(2)
    left, right = page.locator("article").all()
    expect(right.locator("h3").first).to_have_text(f"{FORMULA}/a.0")
    assert (left.bounding_box()["y"] == right.bounding_box()["y"]) == (width > 1000)
    # The task, 3 replies, a command and its output, the summary twice, an edit, patch and tests.
    assert left.inner_text().count(MARKUP) == 11 + 3  # Each reply has its reasoning.
    expect(left.locator(".reasoning")).to_have_text([MARKUP] * 3)
    for words in ("The model compacted", "Dropped turns 1, 3", "Kept the task and turn 2"):
        expect(left.locator(".rewrite")).to_contain_text(words)
    expect(left).to_contain_text("+    return a + b")
    page.locator("figure .mark-symbol.role-mark path").first.hover(force=True)
    expect(page.locator("#vg-tooltip-element")).to_be_visible()
    assert page.locator("img, b:text('cmd')").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.faults == []


def check_search(page):
    page.get_by_label("in their text too").check()
    for field, value, found in (("query", "NEEDLE", 2), ("query", "/b.", 2), ("query", "", 4)):
        page.locator(f"[name={field}]").fill(value)
        expect(page.locator("#count")).to_have_text(f"1\N{EN DASH}{found} of {found}")
    page.get_by_label("Verdict").select_option("unsolved")
    expect(page.locator("#list tr")).to_have_count(3)
    page.get_by_label("Compaction").select_option("model")
    expect(page.locator("#count")).to_have_text("No episode matches")


def test_search_and_filters(report, browser):
    check_search(page := open_page(browser, report))
    assert page.faults == []


def test_past_the_size_limit_episodes_load_from_beside_the_page(
    runs, browser, tmp_path, monkeypatch
):
    monkeypatch.setattr(episode_store, "INLINE_BYTES", 1500)
    path = tmp_path / "a #1?.html"
    assert main(["report", *runs, "--output", str(path)]) == 0
    assert len(list(path.with_suffix(".episodes").iterdir())) > 1
    check_search(page := open_page(browser, path))
    assert page.faults == []
    shutil.rmtree(path.with_suffix(".episodes"))
    (page := open_page(browser, path)).locator("#list a").first.click()
    expect(page.locator("#panes")).to_contain_text("Keep the folder")


def test_exports_keep_text_as_text(report):
    with report.with_suffix(".csv").open(newline="") as file:
        busy, idle = csv.DictReader(file)
    assert (idle["arm"], idle["prices.source"]) == (f"'{FORMULA}",) * 2
    assert [float(busy[key]) for key in ("solved", "budget_4.work_tree")] == [1, 1]
    lines = report.with_suffix(".md").read_text().splitlines()
    assert lines[3].startswith(r"| =1+cmd\|\<b\> | 0.0% (0.0 to 80.2) |")
    plots = sorted(report.with_suffix(".plots").iterdir())
    assert len(plots) == 4
    assert FORMULA in ElementTree.parse(plots[0]).getroot().itertext()


def test_an_export_replaces_only_an_earlier_one(runs, tmp_path):
    words = ["report", runs[0], "--output", str(tmp_path / "notes.html")]
    assert main(words) == main(words) == 0
    (tmp_path / "notes.md").write_text("mine")
    assert main(words) == 2
    assert (tmp_path / "notes.md").read_text() == "mine"


def test_a_training_run_shows_its_curves_and_the_learner_s_own_advantages(training, browser):
    page = open_page(browser, training / "report.html")
    expect(page.locator("figure[data-name=reward] svg")).to_be_visible()
    page.get_by_text("More curves").click()
    expect(page.locator("figure[data-name=staleness] svg")).to_be_visible()
    episodes = list(read_episodes(training))
    update, group = next(
        (update["step"], group)
        for update in read_lines(training / "metrics.jsonl")
        for number in update["groups"]
        for group in [episodes[4 * number : 4 * number + 4]]
        if len({episode.reward for episode in group}) > 1
    )
    weights = [weight for row in weigh([group], 0)[0] for weight in token_weights(row) if weight]
    for episode in group:
        mine, weights = weights[: episode.output_tokens], weights[episode.output_tokens :]
        page.evaluate(
            "id => location.hash = `episode=${id}`", f"{training.name}/{episode.start.id}"
        )
        expect(page.locator("article h3").first).to_contain_text(episode.start.id)
        words = f"in update {update}, with advantage {mine[0]:+.2f}"
        expect(page.locator("article")).to_contain_text(words)
        spans = page.locator(".strip :is(.raised, .lowered)")
        assert sum(spans.evaluate_all("all => all.map(e => +e.style.flexGrow)")) == len(mine)
    assert page.faults == []


def test_a_collection_shows_its_sft_targets(collection, browser):
    page = open_page(browser, collection / "report.html")
    page.get_by_label("Compaction").select_option("any")
    page.locator("#list a").first.click()
    for words in ("Discarded by the judge", "written by the judge", "an SFT target"):
        expect(page.locator("article")).to_contain_text(words)
    assert page.faults == []
