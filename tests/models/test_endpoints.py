"""Evaluations through HTTP. The replies are scripted, in the forms of vLLM and of OpenAI."""

import pytest
from support import (
    COMPACT,
    FIX,
    SUBMIT,
    SUMMARY,
    Script,
    bash,
    chat_response,
    read_lines,
    task_row,
    the_arm,
    write_rows,
)

from autocompact.cli import main
from autocompact.episode import ToolCall
from autocompact.records.folder import read_episodes


def test_vllm_gets_ids_and_every_sampling_field_and_its_ids_are_kept(evaluate, tmp_path, qwen):
    qwen.tokenizer.save_pretrained(tmp_path / "tokenizer")
    fix, submit = (Script(qwen, []).ids(call) for call in (FIX, SUBMIT))

    def completion(ids, finish):
        logprobs = {"token_logprobs": [-0.5] * len(ids)}
        choice = {"text": "", "token_ids": ids, "logprobs": logprobs, "finish_reason": finish}
        return {"choices": [choice], "usage": {"prompt_tokens": 1, "completion_tokens": len(ids)}}

    answers = [
        completion(fix[:5], "abort"),
        completion(fix[5:], "stop"),
        completion(submit, "stop"),
    ]
    code, requests = evaluate(
        answers, "policy.backend=vllm", f"policy.tokenizer={tmp_path}/tokenizer"
    )
    explicit = {"path": "/v1/completions", "model": "m", "logprobs": 0, "return_token_ids": True}
    explicit |= {"temperature": 1.0, "top_k": -1, "top_p": 1.0, "repetition_penalty": 1.0}
    assert all(explicit.items() <= request.items() for request in requests)
    assert requests[1]["prompt"] == requests[0]["prompt"] + fix[:5]
    [episode] = read_episodes(tmp_path / "run")
    assert [exchange.reply.ids for exchange in episode.exchanges] == [fix, submit]
    assert episode.exchanges[0].reply.logprobs == [-0.5] * len(fix)
    assert (code, episode.outcome) == (0, "resolved")


def test_a_chat_episode_compacts_and_is_priced(evaluate, tmp_path):
    answers = [
        chat_response(bash("cat calc.py"), prompt_tokens=500, cached=0),
        chat_response(COMPACT, prompt_tokens=600, cached=100),
        chat_response(content=SUMMARY, prompt_tokens=700, cached=0),
        chat_response(FIX, SUBMIT, prompt_tokens=650, cached=0),
    ]
    code, requests = evaluate(answers, "prices={input: 10, cached: 1, output: 100}")
    assert requests[1]["messages"][2]["tool_calls"][0]["function"]["arguments"] == (
        '{"command": "cat calc.py"}'
    )
    assert requests[1]["messages"][3]["tool_call_id"] == "id0"
    assert requests[2]["messages"][:4] == requests[1]["messages"]
    assert [request["tool_choice"] for request in requests] == ["auto", "auto", "none", "auto"]
    assert not {"temperature", "max_tokens"} & requests[0].keys()
    arm = the_arm(tmp_path)
    assert (code, arm["episodes"], arm["solved"], arm["compacted"]) == (0, 1, 1, 1)
    cached = 0 + 520 + 620 + 600  # The first turn is carried, so it is still a hit.
    assert arm["cost_usd"] == pytest.approx(((2450 - cached) * 10 + cached + 80 * 100) / 1e6)
    assert arm["billed_usd"] == pytest.approx((2350 * 10 + 100 + 80 * 100) / 1e6)
    [prediction] = read_lines(tmp_path / "run/preds.jsonl")
    assert "+    return a + b" in prediction["model_patch"]
    assert main(["grade", str(tmp_path / "tasks.jsonl"), str(tmp_path / "run/preds.jsonl")]) == 0


def test_broken_chat_calls_run_nothing_and_leave_a_valid_history(evaluate, tmp_path):
    broken = chat_response(FIX)
    broken["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] = '{"path": '
    mistyped = chat_response(ToolCall("bash", {"command": ["ls"]}))
    answers = [broken, chat_response(FIX, finish="length"), mistyped, chat_response(SUBMIT)]
    messages = evaluate(answers)[1][-1]["messages"]
    assert ["tool_calls" in message for message in messages[2::2]] == [False, False, True]
    for message, advice in zip(messages[3::2], ["JSON", "cut off", "type string"], strict=True):
        assert advice in message["content"]
    assert the_arm(tmp_path)["solved"] == 0


def test_the_endpoint_s_count_drives_forced_compaction(evaluate, tmp_path):
    answers = [chat_response(bash("true")), chat_response(FIX, prompt_tokens=5000)]
    answers += [chat_response(content=SUMMARY), chat_response(SUBMIT)]
    evaluate(answers, "context.force_at=4000", "context.keep_turns=0")
    [episode] = read_episodes(tmp_path / "run")
    assert [compaction.trigger for compaction in episode.compactions] == ["forced"]
    # The estimate was far too low. What no request for a summary can hold is carried instead.
    assert episode.rewrites[0].after[2:-1] == episode.rewrites[0].before[-2:]


def test_a_refused_key_stops_the_job_and_is_written_nowhere(
    evaluate, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-test-secret")
    refusal = {"error": {"message": "Incorrect key sk-test-secret"}}
    named = "policy.api_key_env=OPENAI_API_KEY"
    for status, expected in ((401, 1), (500, 3)):
        code, requests = evaluate([(status, refusal)], "retries=0", named)
        assert (code, len(requests)) == (2, expected)
    written = [path.read_text() for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert "sk-test-secret" not in "".join([*written, *capsys.readouterr()])


def test_errors_score_nothing_and_a_rerun_finishes_only_them(evaluate, tmp_path):
    settings = "repeats=2", "concurrency=1", "retries=0", "policy.timeout=2"
    evaluate([chat_response(FIX, SUBMIT), (503, {})], *settings)
    arm = the_arm(tmp_path)
    assert (arm["episodes"], arm["errors"], arm["solved"]) == (2, 1, 0.5)
    assert len(evaluate([chat_response(SUBMIT)], *settings)[1]) == 1
    assert (the_arm(tmp_path)["errors"], the_arm(tmp_path)["solved"]) == (0, 0.5)
    assert evaluate([(503, {})], *settings) == (0, [])


@pytest.mark.parametrize(
    "change", ["policy.model=other", "limits.steps=7", "prompts=practice", "context.window=9999"]
)
def test_a_changed_setting_is_refused_by_name(evaluate, capsys, change):
    assert evaluate([chat_response(SUBMIT)])[0] == 0
    assert evaluate([{}], change) == (2, [])
    assert f"({change.partition('=')[0]} was" in capsys.readouterr().err


def test_a_changed_task_is_refused_and_a_changed_price_is_not(evaluate, tmp_path, capsys):
    evaluate([chat_response(SUBMIT)])
    assert evaluate([{}], "prices.output=1000000", "concurrency=3") == (0, [])
    assert the_arm(tmp_path)["cost_usd"] == pytest.approx(20)
    write_rows(tmp_path / "tasks.jsonl", task_row(problem_statement="Another."))
    assert evaluate([{}]) == (2, [])
    assert "(tasks was" in capsys.readouterr().err


def test_report_and_show_keep_text_as_text(evaluate, tmp_path, capsys):
    evaluate([chat_response(bash("true"), SUBMIT, content="\x1b[2J")])
    run = (tmp_path / "run").rename(tmp_path / "<script>")
    assert main(["report", str(run)]) == 0
    page = (run / "report.html").read_text()
    assert "<h1>&lt;script&gt;" in page
    assert main(["show", str(run)]) == main(["show", str(run), "default/calc.0"]) == 0
    shown = capsys.readouterr().out
    assert "default/calc.0" in shown
    assert "\\x1b[2J" in shown
    assert "\x1b" not in shown
