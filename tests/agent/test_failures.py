"""Each row of the table of failures: whose fault it is, and what follows."""

import json
import time
from dataclasses import replace

import pytest
from providers import Provider
from support import (
    FIX,
    SUBMIT,
    SUMMARY,
    bash,
    chat_response,
    play,
    task_row,
    the_arm,
    the_episode,
    write_rows,
)

from autocompact.cli import main
from autocompact.errors import Stopped
from autocompact.models import endpoint, failures
from autocompact.records.folder import locked, read_episodes

SOLVES = 200, chat_response(FIX, SUBMIT)


def error(status, message, **fields):
    return status, {"error": {"message": message, **fields}}


def several(folder, count, poisoned=1):
    rows = [task_row(instance_id=f"t{n}") for n in range(count)]
    rows[poisoned]["problem_statement"] = "POISON"
    return f"tasks.source={write_rows(folder / 'several.jsonl', *rows)}"


def is_poisoned(body):
    return "POISON" in body["messages"][1]["content"]


TOO_LONG = "prompt is too long: 8300 tokens > 8192 maximum"
OVERFLOWS = [
    error(400, "Input tokens exceed the configured limit", code="context_length_exceeded"),
    error(400, TOO_LONG),
    error(400, "Provider returned error", metadata={"raw": json.dumps({"message": TOO_LONG})}),
    (200, {"error": {"code": 502, "message": f"Upstream: {TOO_LONG}"}}),
    (400, [{"error": {"message": "The input token count (9000) exceeds the maximum allowed"}}]),
]


@pytest.mark.parametrize("overflow", OVERFLOWS)
@pytest.mark.parametrize("strategy", ["none", "threshold", "learned"])
def test_an_overflow_brings_a_summary_or_ends_with_a_grade(evaluate, tmp_path, strategy, overflow):
    script = [FIX, *[bash("seq 500")] * 5, SUBMIT]

    def answer(path, body):
        if (size := len(json.dumps(body["messages"])) // 2) > 4500:
            return overflow
        if body["tool_choice"] == "none":
            return 200, chat_response(content=SUMMARY, prompt_tokens=size)
        return 200, chat_response(script.pop(0), prompt_tokens=size)

    assert evaluate(answer, f"context={{strategy: {strategy}, window: 32768}}")[0] == 0
    episode = the_episode(tmp_path)
    expected = ("window_full", False) if strategy == "none" else ("submitted", True)
    assert (episode.outcome, episode.reason, episode.compacted) == ("resolved", *expected)


@pytest.mark.parametrize(
    ("refusal", "requests"),
    [
        (error(400, "Bad request"), 1),
        (error(400, "Filtered", code="content_filter"), 1),
        (error(403, "Flagged", metadata={"flagged_input": "the context window bug"}), 1),
        (error(400, TOO_LONG), 1),
        ((200, chat_response(finish="content_filter")), 6),
    ],
)
def test_one_refused_task_is_an_error_by_name_and_the_job_finishes(
    evaluate, tmp_path, capsys, refusal, requests
):
    tasks = several(tmp_path, 3, poisoned=0), "concurrency=1"
    for _ in range(2):  # The rerun does not stop there either.
        code, sent = evaluate(lambda path, body: refusal if is_poisoned(body) else SOLVES, *tasks)
        assert (code, sum(map(is_poisoned, sent))) == (0, requests)
        out, err = capsys.readouterr()
        assert "default/t0.0 is an error" in err
    assert "has no solve rate yet" in out and "66.7% to 100.0%" in out and "solves" not in out
    assert (the_arm(tmp_path)["errors"], the_arm(tmp_path)["solved_at_most"]) == (1, 1)


@pytest.mark.parametrize(
    "outage",
    [
        error(503, "Down"),
        error(500, "Oops"),
        error(429, "Throttled", code="insufficient_quota"),
        (200, {"error": {"code": 502, "message": "No upstream"}}),
        (200, ["not", "an", "object"]),
    ],
)
@pytest.mark.system
def test_an_endpoint_that_has_answered_is_waited_for(evaluate, tmp_path, outage):
    began = []

    def answer(path, body):
        began.append(time.monotonic())
        return (*outage, {}) if began[1:] and began[-1] < began[1] + 2.5 else SOLVES

    assert evaluate(answer, several(tmp_path, 4), "concurrency=2", "retries=0")[0] == 0
    assert (the_arm(tmp_path)["solved"], the_arm(tmp_path)["errors"]) == (1, 0)


def test_errors_are_tried_again_before_the_job_ends(evaluate, tmp_path):
    seen = []

    def answer(path, body):
        seen.append(is_poisoned(body))
        return error(503, "Loading") if all(seen) else SOLVES

    assert evaluate(answer, several(tmp_path, 2, poisoned=0), "concurrency=1")[0] == 0
    assert (the_arm(tmp_path)["solved"], seen[-2:]) == (1, [False, True])


def test_an_outage_that_outlasts_the_wait_is_not_waited_for_again(evaluate, tmp_path):
    answers = [SOLVES, (*error(503, "Down"), {"Retry-After-Ms": "100"})]
    _, requests = evaluate(
        answers, several(tmp_path, 4), "concurrency=1", "policy.timeout=1", "retries=0"
    )
    assert (the_arm(tmp_path)["errors"], len(requests) <= 1 + 10 + 3 + 3) == (3, True)


def test_a_quota_that_does_not_clear_stops_the_job(evaluate, tmp_path, capsys, monkeypatch):
    assert failures.find_fault(429, "insufficient_quota").raises is Stopped
    assert 120 <= failures.QUOTA.patience <= 300
    monkeypatch.setattr(endpoint, "QUOTA", quota := replace(failures.QUOTA, patience=0.3))
    monkeypatch.setattr(failures, "FAULTS", (quota, *failures.FAULTS))
    answers = [SOLVES, error(429, "No", code="insufficient_quota")]
    code, requests = evaluate(answers, several(tmp_path, 3), "concurrency=1")
    assert (code, len(requests) > 5, "quota" in capsys.readouterr().err) == (2, True, True)
    assert the_arm(tmp_path)["solved"] == pytest.approx(1 / 3)


XML_CALL = "<tool_call>\n<function=bash>\n<parameter=command>\nls\n</parameter>\n</function>"
NOTHING = chat_response(content="") | {"usage": {"prompt_tokens": 0, "completion_tokens": 0}}


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (NOTHING, "were empty"),
        (chat_response(finish="content_filter"), "content filter"),
        (chat_response(content=XML_CALL), "tool-call parser"),
        (chat_response(content='[TOOL_CALLS]bash[ARGS]{"command": "ls"}'), "tool-call parser"),
    ],
)
def test_a_server_that_cannot_work_is_named_after_a_few_requests(
    evaluate, tmp_path, capsys, response, cause
):
    code, requests = evaluate([response])
    assert (code, len(requests) <= 6, the_episode(tmp_path).outcome) == (2, True, "error")
    assert cause in capsys.readouterr().err


def test_a_model_that_writes_broken_calls_fails_by_itself(evaluate, tmp_path):
    assert evaluate([chat_response(content='<tool_call>{"name": bash')], "limits.steps=5")[0] == 0
    assert the_episode(tmp_path).outcome == "unresolved"


def test_a_busy_server_s_queue_is_not_on_the_episode_s_clock(evaluate, tmp_path):
    server = Provider([(bash("true"),), (bash("true"),), (FIX, SUBMIT)])
    evaluate(lambda *request: time.sleep(1.6) or server(*request), "limits.seconds=3")
    assert (the_episode(tmp_path).reason, the_episode(tmp_path).seconds > 3) == ("submitted", True)


@pytest.mark.parametrize(
    "body", [[{"error": {"message": "Own words."}}], {"detail": "Own words."}, "Own words."]
)
def test_the_server_s_words_are_shown(evaluate, capsys, body):
    assert evaluate([(400, body)])[0] == 2
    assert "HTTP 400: Own words." in capsys.readouterr().err


async def test_a_fault_of_ours_ends_one_episode_without_a_score(tmp_path, qwen):
    episode, _ = await play(tmp_path, qwen, [FIX, KeyError("ours")], retries=2)
    assert (episode.reward, episode.failures, episode.steps) == (None, ["KeyError('ours')"], 1)


def test_show_tells_running_episodes_from_errors(evaluate, tmp_path, capsys):
    evaluate([chat_response(bash("true")), (401, {})])
    capsys.readouterr()
    with locked(tmp_path / "run"):
        assert main(["show", str(tmp_path / "run")]) == 0
    assert main(["show", str(tmp_path / "run")]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "calc.0" in line]
    assert [row[1] for row in rows] == ["running", "unfinished"]
    assert not next(read_episodes(tmp_path / "run")).failure
