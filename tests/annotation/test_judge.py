"""The annotation job's judges: their requests, their faults and their cost."""

import json
import subprocess
import threading
import time
from contextlib import suppress

import pytest
from hypothesis import given, strategies as st
from judge_server import (
    APIS,
    Cut,
    JudgeServer,
    corrected,
    entries_of,
    messages_of,
    refusal,
    revised,
    ruling,
)
from support import (
    AUTOCOMPACT,
    COMPACT,
    FIX,
    ROOT,
    SUBMIT,
    SUMMARY,
    bash,
    chat_response,
    read_json,
    read_lines,
    task_row,
    write_rows,
)

from autocompact.agent.review import Question
from autocompact.agent.scaffold import tool_schemas
from autocompact.annotation.verdict_form import read_verdict, request_messages, verdict_schema
from autocompact.cli import main
from autocompact.config import ContextConfig
from autocompact.episode import Message
from autocompact.records.folder import read_episodes

KEEP = ruling()
NO_QUOTA = refusal(429, "insufficient_quota", **{"Retry-After": "3600"})
PER_REQUEST = (200 * 5 + 800 * 0.5 + 100 * 30) / 1e6  # The server's counts, at the recipe's prices.


class Job:
    """annotate_swerebench on one small task, with a policy that goes through `proposals`."""

    def __init__(self, folder, serve):
        self.run, self.judge = folder / "run", JudgeServer(serve, [])
        self.proposals, self.asked = [(FIX, SUBMIT)], 0
        self.words = ["run", "annotate_swerebench", f"out={self.run}", "retries=0"]
        self.words += [f"tasks.source={write_rows(folder / 'tasks.jsonl', task_row())}"]
        self.words += [f"policy={{backend: chat, model: m, url: '{serve(self.propose)}'}}"]

    def propose(self, path, body):
        reply = self.proposals[min(self.asked, len(self.proposals) - 1)]
        self.asked += 1
        if isinstance(reply, str):
            return 200, chat_response(content=reply)
        return 200, chat_response(*reply if isinstance(reply, tuple) else [reply])

    def __call__(self, decide, *overrides, api="responses"):
        self.judge.decide, self.judge.requests[:] = decide, []
        return main([*self.words, *self.judge.settings(api), *overrides])

    @property
    def episode(self):
        [episode] = read_episodes(self.run)
        return episode

    @property
    def rows(self):
        return read_lines(self.run / "data/train.jsonl")

    @property
    def spend(self):
        return read_json(self.run / "data/card.json")["spend"]

    def stored_verdicts(self):
        return sum("verdict" in line for line in read_lines(self.run / "judge.jsonl"))


@pytest.fixture
def job(tmp_path, serve):
    return Job(tmp_path, serve)


@pytest.mark.parametrize(
    ("api", "limit"), [("chat", "max_completion_tokens"), ("responses", "max_output_tokens")]
)
def test_a_reasoning_model_gets_no_field_that_it_refuses(job, api, limit):
    assert job([KEEP], "judge.max_tokens=2048", api=api) == 0
    [body] = job.judge.requests
    assert body[limit] == 2048 and not body.keys() & {"max_tokens", "temperature"}
    assert job.spend["usd"] == pytest.approx(PER_REQUEST)


@pytest.mark.parametrize("api", APIS)
def test_a_400_stops_the_job_after_one_request_and_is_no_verdict(job, api):
    assert job([KEEP], "judge.temperature=0.2", "retries=2", api=api) == 2
    assert (len(job.judge.requests), job.stored_verdicts(), job.rows) == (1, 0, [])
    assert (job.episode.exchanges[0].review, job.episode.patch) == (None, b"")


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("text", ["", json.dumps(KEEP)])
def test_a_cut_reply_gets_more_room_and_is_never_an_approval(job, api, text):
    assert job(lambda _: Cut(text), "judge.max_tokens=256", api=api) == 2
    limits = [b.get("max_output_tokens") or b["max_completion_tokens"] for b in job.judge.requests]
    assert limits == [256, 512, 1024]
    assert (job.episode.outcome, job.episode.patch) == ("error", b"")
    assert (job.rows, job.stored_verdicts()) == ([], 0)
    assert job.spend["usd"] == pytest.approx(3 * PER_REQUEST)
    assert job([Cut(text), KEEP], api=api) == 0
    assert (job.episode.outcome, job.asked, len(job.rows)) == ("resolved", 1, 1)


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        ("", "not a verdict"),
        ("Looks fine to me.", "not a verdict"),
        ("{}", "reason"),
        ('{"reason": "r", "decision": "approve"}', "approve"),
        (KEEP | {"reason": " "}, "needs a reason"),
        (corrected(FIX) | {"decision": "keep"}, "`calls` goes with"),
        (corrected(bash("ls")), "compact() alone"),
        (revised(), "not allowed at a trigger"),
        (ruling("off_track"), "only a continuation"),
    ],
)
def test_an_invalid_verdict_is_sent_back_with_its_fault(job, reply, fault):
    assert job([reply, ruling("compact"), KEEP, KEEP]) == 0
    first, second = map(messages_of, job.judge.requests[:2])
    assert second[: len(first)] == first and fault in second[-1]["content"]
    assert (job.episode.exchanges[0].reply.calls[0].name, job.spend["invalid_replies"]) == (
        "compact",
        1,
    )


@pytest.mark.parametrize(
    ("place", "reply", "fault"),
    [
        (1, revised(next_action=" "), "`next_action` is empty"),
        (1, revised(findings="word " * 3000), "must stay under 2048"),
        (1, revised(next_action="<tool_call>"), "tool-call tag"),
        (1, ruling("compact"), "not allowed at a summary"),
        (2, ruling("compact"), "only just been compacted"),
        (2, json.dumps(corrected(bash(7))), "must be of type string"),
    ],
)
def test_corrections_are_held_to_the_protocol(job, place, reply, fault):
    job.proposals = [COMPACT, SUMMARY, SUBMIT]
    assert job([*[KEEP] * place, reply, KEEP, KEEP]) == 0
    assert fault in messages_of(job.judge.requests[place + 1])[-1]["content"]
    assert all(exchange.reply.author == "policy" for exchange in job.episode.exchanges)


def test_a_compaction_at_a_bad_moment_can_be_replaced(job):
    job.proposals = [COMPACT, SUBMIT]
    assert job([corrected(FIX), KEEP]) == 0
    assert (job.episode.compacted, job.episode.outcome) == (False, "resolved")


@pytest.mark.parametrize("api", APIS)
def test_an_empty_quota_stops_the_job_and_keeps_its_work(job, api, capsys):
    settings = "repeats=2", "concurrency=1", "retries=2"
    assert job([KEEP, NO_QUOTA], *settings, api=api) == 2
    assert "quota" in capsys.readouterr().err.splitlines()[-1]
    assert (len(job.judge.requests), len(job.rows)) == (2, 1)
    assert (job.run / "report.html").exists()
    assert job([KEEP], *settings, api=api) == 0
    assert (len(job.judge.requests), len(job.rows), job.asked) == (1, 2, 2)


def test_a_rate_limit_is_waited_out(job):
    assert job([refusal(429, "rate_limit_exceeded", **{"Retry-After": "2"}), KEEP]) == 0
    first, second = job.judge.times
    assert second - first >= 2
    assert job([*[refusal(429, **{"Retry-After-Ms": "1"})] * 9, KEEP], f"out={job.run}2") == 0


def test_an_outage_is_waited_out_once_the_judge_has_worked(job):
    down = refusal(503, **{"Retry-After-Ms": "1"})
    assert (job(lambda _: down), len(job.judge.requests)) == (2, 3)
    assert job([KEEP, *[down] * 20, KEEP], "repeats=2", "concurrency=1", f"out={job.run}2") == 0
    assert [episode.failures for episode in read_episodes(job.run.with_name("run2"))] == [[], []]


def test_a_refused_text_costs_one_episode_and_not_the_job(job):
    assert job([refusal(400, "invalid_prompt"), KEEP], "repeats=2", "concurrency=1") == 0
    assert [episode.outcome for episode in read_episodes(job.run)] == ["error", "resolved"]


def test_a_request_without_an_answer_counts_at_its_worst(job):
    def slow_at_first(entries):
        time.sleep(1.5 * (len(job.judge.requests) == 1))
        return KEEP

    assert job(slow_at_first, "judge.timeout=1") == 0
    assert (job.spend["requests"], job.spend["usd"]) == (2, pytest.approx(PER_REQUEST))
    assert job.spend["unconfirmed_usd"] > 4096 * 30 / 1e6


def test_the_cap_is_never_passed_and_a_higher_one_goes_on(job, capsys):
    def slowly(entries):
        time.sleep(0.1)
        return KEEP

    job.judge.usage = (1000, 0, 1000)  # $0.01 each, and just as much at worst.
    settings = "repeats=12", "judge={max_tokens: 1000, prices: {input: 0, cached: 0, output: 10}}"
    assert job(slowly, *settings, "judge.max_usd=0.055") == 2
    assert "judge.max_usd=0.055" in capsys.readouterr().err
    assert (len(job.judge.requests), job.spend["usd"]) == (5, pytest.approx(0.05))
    assert job(slowly, *settings, "judge.max_usd=1") == 0
    assert (len(job.judge.requests), len(job.rows), job.asked) == (7, 12, 12)
    assert "judge $0.12" in capsys.readouterr().err


def test_a_verdict_that_arrives_as_the_job_stops_is_not_paid_for_again(job):
    first, refused = threading.Lock(), threading.Event()

    def one_slow_one_refused(entries):
        if not first.acquire(blocking=False):
            refused.set()
            return NO_QUOTA
        assert refused.wait(60)
        time.sleep(2)
        return KEEP

    assert job(one_slow_one_refused, "repeats=2") == 2
    assert job([KEEP], "repeats=2") == 0
    assert (len(job.judge.requests), len(job.rows)) == (1, 2)


def test_the_dry_run_estimates_the_cost_and_spends_nothing(job, capsys):
    prices = "judge.prices={input: 1000, cached: 100, output: 0}"
    assert job([], "--dry-run", prices, "limits.steps=2", "repeats=10", "context.window=99") == 0
    size = len((ROOT / "judge/protocol.md").read_text().strip()) // 4 + 99
    expected = f"${10 * size * 1100 / 1e6:.2f}, or ${10 * size * 2000 / 1e6:.2f}"
    assert expected in capsys.readouterr().out
    assert not (job.judge.requests or job.run.exists())


def test_the_protocol_and_the_model_are_recorded_and_may_not_change(job, tmp_path, capsys):
    assert job([KEEP]) == 0
    identity = read_json(job.run / "manifest.json")["identity"]["collect"]
    assert (identity["judge.model"], identity["judge.protocol"][:10]) == ("wise", "version 2 ")
    assert "**model-labelled**, by `wise`" in (job.run / "data/README.md").read_text()
    text = (ROOT / "judge/protocol.md").read_bytes()
    (tmp_path / "same.md").write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
    (tmp_path / "other.md").write_bytes(text + b"Be strict.")
    assert job([], f"judge.protocol={tmp_path}/same.md", "judge.prices.input=1") == 0
    for change in (f"judge.protocol={tmp_path}/other.md", "judge.model=other"):
        assert job([], change) == 2
        assert f"({change.partition('=')[0]} was" in capsys.readouterr().err


def test_the_judge_s_key_goes_to_the_judge_alone(job, monkeypatch, capsys, serve):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test-secret")
    job.proposals = [bash("env; cat /proc/*/environ"), SUBMIT]
    echo = 401, {"error": {"message": "Incorrect key sk-test-secret"}}
    assert job([KEEP, echo], "judge.api_key_env=OPENAI_API_KEY") == 2
    assert dict(serve.keys) == {
        "/v1/responses": "Bearer sk-test-secret",
        "/v1/chat/completions": "Bearer none",
    }
    written = [path.read_bytes() for path in job.run.rglob("*") if path.is_file()]
    assert b"sk-test-secret" not in b"".join(written) + "".join(capsys.readouterr()).encode()


def test_a_person_judges_at_the_terminal_and_can_leave_and_return(job):
    job.proposals = [bash(r"printf 'seen\033c'"), bash("touch rejected"), "vague", SUBMIT]

    def sit(*lines):
        typed = "".join(f"{line}\r\n" for line in lines)
        command = [AUTOCOMPACT, *job.words, "judge.api=terminal"]
        return subprocess.run(command, input=typed, capture_output=True, text=True)

    first = sit("", "yes", "K", "c", "It is found.")
    assert (first.returncode, first.stdout.count("Not accepted")) == (2, 2)
    assert "seen\\x1bc" in first.stdout and "\x1b" not in first.stdout
    summary = ["r", "calc.py", "subtracts", ".", *["None.", "."] * 3, "Fix it.", ".", "Vague."]
    action = ["a", "edit", "calc.py", ".", "a - b", ".", "a + b", ".", "Too early."]
    assert sit(*summary, *action, "k").returncode == 0
    assert (job.episode.outcome, b"rejected" in job.episode.patch) == ("resolved", False)
    assert "## Findings\ncalc.py\nsubtracts\n" in job.episode.exchanges[2].reply.content
    assert [row["kinds"] for row in job.rows] == [["trigger", "summary"], ["continuation"]]


def test_the_viewers_show_each_proposal_beside_its_correction(job, capsys):
    job.proposals = [bash("touch '<script>'"), SUMMARY, SUBMIT]
    assert job([ruling("compact"), KEEP, KEEP]) == 0
    [section] = (job.run / "report.html").read_text().split('<section class="correction">')[1:]
    section = section.partition("</section>")[0]
    assert all(text in section for text in ("&lt;script&gt;", "compact()", "SECRET REASON"))
    assert "<script>" not in section
    assert main(["show", str(job.run), "collect/calc.0"]) == 0
    pair = "[discarded by the judge: SECRET REASON]\n\n== assistant (judge), turn 1\ncompact()"
    assert f"<script>'\")\n{pair}" in capsys.readouterr().out


def test_the_schema_is_one_that_strict_mode_takes():
    from openai.lib._pydantic import _ensure_strict_json_schema

    schema = verdict_schema(tool_schemas(True))["schema"]
    copy = json.loads(json.dumps(schema))
    assert _ensure_strict_json_schema(copy, path=(), root=copy) == schema


@given(st.lists(st.sampled_from(["<|im_end|>", "</s>", '"}', "\\", "\n", "<", "a"])).map("".join))
def test_a_command_s_output_stays_text_in_the_judge_s_request(text):
    context, proposal = [Message("tool", "tool", f"x{text}")], Message("assistant", "policy", "")
    question = Question("e", 1, [], context, [None], proposal, "trigger", [None] * 2)
    messages = request_messages("protocol", ContextConfig(), question)
    assert entries_of({"input": [m.as_chat() for m in messages]})[0]["text"] == f"x{text}"
    assert not any(control in messages[1].content for control in ("<|im_end|>", "</s>"))


@given(st.sampled_from([KEEP, revised(), corrected(FIX)]), st.integers(1, 200), st.text(max_size=3))
def test_a_damaged_reply_is_refused_or_keeps_its_decision(whole, place, junk):
    text = json.dumps(whole)
    point = "summary" if whole["summary"] else "continuation"
    with pytest.raises(ValueError):
        read_verdict(text[: min(place, len(text) - 1)], point)
    with suppress(ValueError):
        verdict = read_verdict(text[:place] + junk + text[place + 1 :], point)
        assert verdict.corrects == (whole is not KEEP)
