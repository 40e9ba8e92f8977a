"""Episodes against each provider's rules, and the tolerant reading of what they send."""

import json
import os

import pytest
from providers import PROVIDERS, THOUGHT, DeepSeek, Gemini, Mistral, Provider
from support import (
    COMPACT,
    FIX,
    ROOT,
    SUBMIT,
    SUMMARY,
    bash,
    chat_response,
    read_lines,
    the_arm,
    the_episode,
    tool_results,
)

from autocompact.cli import main
from autocompact.config import JudgeConfig, PolicyConfig
from autocompact.errors import UserError
from autocompact.models.endpoint import read_key
from autocompact.models.request import amended

TWO_COMPACTIONS = [(bash("cat calc.py"), bash("ls")), (COMPACT,), SUMMARY, "No call.", (FIX,)]
TWO_COMPACTIONS += [(COMPACT,), SUMMARY, (SUBMIT,)]


def with_message(*calls, usage=None, finish=None, **fields):
    response = chat_response(*calls, finish=finish)
    response["choices"][0]["message"] |= fields
    return response | {"usage": usage or response["usage"]}


@pytest.mark.parametrize("kept", [0, 2])
@pytest.mark.parametrize("kind", PROVIDERS)
def test_an_episode_with_two_compactions(evaluate, tmp_path, capsys, kind, kept):
    server = kind(TWO_COMPACTIONS)
    assert (
        evaluate(server, f"policy={json.dumps(kind.settings)}", f"context.keep_turns={kept}")[0]
        == 0
    )
    episode = the_episode(tmp_path)
    assert (episode.outcome, len(episode.rewrites), episode.failures) == ("resolved", 2, [])
    assert len(server.refusals) == (kind is Mistral)  # From which we learn its order of roles.
    returned = [reply for body in server.requests for reply in server.replies_in(body)]
    assert returned
    assert all(reply in server.sent or "I have read" in reply["content"] for reply in returned)
    assert not any(THOUGHT in message.content for message in episode.messages)
    assert main(["show", str(tmp_path / "run"), episode.start.id]) == 0
    assert (THOUGHT in capsys.readouterr().out) == kind.shows_reasoning
    for value in kind.settings.get("request", {}).items():
        assert "{}: {}".format(*value) in (ROOT / "docs/models.md").read_text()


@pytest.mark.parametrize("kind", PROVIDERS)
def test_a_judge_s_correction_is_taken_as_history(evaluate, tmp_path, kind):
    (tmp_path / "judge.py").write_text(
        "from autocompact.agent.review import Verdict\n"
        "from autocompact.episode import ToolCall\n"
        "class Judge:\n"
        "    async def review(self, point, context, proposal):\n"
        "        return Verdict('Why.', calls=(ToolCall('compact'),) * (len(context) == 2))\n"
    )
    server = kind([(bash("ls"),), SUMMARY, (FIX, SUBMIT)])
    words = "job=collect", "tasks.validate=false", f"judge.rules={tmp_path}/judge.py:Judge"
    assert evaluate(server, f"policy={json.dumps(kind.settings)}", *words)[0] == 0
    assert (the_episode(tmp_path).outcome, the_episode(tmp_path).compacted) == ("resolved", True)
    taught = read_lines(tmp_path / "run/data/train.jsonl")[0]["messages"][-1]
    assert taught["content"] == SUMMARY
    assert taught.get("reasoning_content") == (THOUGHT if kind.shows_reasoning else None)


@pytest.mark.parametrize("kind", [DeepSeek, Gemini])
def test_a_reply_goes_back_unchanged_after_a_resume(evaluate, tmp_path, kind):
    server, settings = kind([(bash("ls"),), (FIX, SUBMIT)]), f"policy={json.dumps(kind.settings)}"
    assert evaluate(lambda *a: (401, {}) if server.sent else server(*a), settings)[0] == 2
    code, [request] = evaluate(server, settings)
    assert (code, request["messages"][2]) == (0, server.sent[0])


def test_a_refused_field_is_named_and_can_be_mended_in_the_same_folder(evaluate, capsys):
    assert evaluate(Mistral([]))[0] == 2
    assert "policy.request can change or remove `max_completion_tokens`" in capsys.readouterr().err
    request = "{max_tokens: $max_completion_tokens, random_seed: $seed, tool_choice: null}"
    code, [sent] = evaluate(Mistral([(SUBMIT,)]), f"policy.request={request}")
    assert (code, sent["max_tokens"], "tool_choice" in sent) == (0, 4096, False)
    assert isinstance(sent["random_seed"], int)
    assert evaluate([{}], "policy.request={top_k: 3}") == (2, [])
    assert "policy.request was" in capsys.readouterr().err


def test_request_merges_moves_and_removes():
    body = {"a": 1, "b": {"c": 2, "d": 3}, "e": 4}
    changes = {"a": None, "b": {"c": None, "f": "$e"}, "g": [None], "seed": "$seed", "h": "$5"}
    expected = {"b": {"d": 3, "f": 4}, "g": [None], "seed": 7, "h": "$5"}
    assert amended(body, changes, {"seed": 7}) == expected
    with pytest.raises(UserError, match=r"\$typo"):
        amended(body, {"a": "$typo"})


def test_the_compressor_has_its_own_request(evaluate, serve):
    helper = Provider(["Shorter."])
    compressor = {
        "backend": "chat",
        "model": "small",
        "url": serve(helper),
        "request": {"top_k": 5},
    }
    words = "context={strategy: guideline, compress: observation, observation_threshold: 20}"
    answers = [chat_response(bash("seq 100")), chat_response(SUBMIT)]
    code, requests = evaluate(answers, words, f"compressor={json.dumps(compressor)}")
    assert (code, helper.requests[0]["top_k"], "top_k" in requests[0]) == (0, 5, False)


@pytest.mark.parametrize(
    ("recipe", "change", "words"),
    [
        ("grpo_swegym", "{top_k: 20}", "sampler differ from the learner"),
        ("grpo_swegym", "{temperature: 0.5}", "sampler differ from the learner"),
        ("grpo_swegym", "{top_k: null}", "sampler differ from the learner"),
        ("eval_swebench_verified_16k", "{max_tokens: 5}", "exact token ids"),
        ("evaluate", "{logit_bias: {1: 2}}", "backend=local takes"),
        ("evaluate", "{stream: true}", "read whole"),
    ],
)
def test_a_field_that_cannot_be_followed_is_refused(capsys, recipe, change, words):
    settings = "policy.model=practice_base", "tasks.source=practice", f"policy.request={change}"
    assert main(["run", recipe, "--dry-run", *settings]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("finish", ["stop", "length"])
def test_an_empty_reply_goes_back_in_a_form_that_is_taken(evaluate, tmp_path, finish):
    empty = with_message(
        finish=finish, reasoning_content="hm" * (finish == "length"), tool_calls=[]
    )
    server = DeepSeek([(FIX, SUBMIT)])
    evaluate(
        lambda path, body: server(path, body) if body["messages"][2:] else (200, empty),
        f"policy={json.dumps(DeepSeek.settings)}",
    )
    assert (the_episode(tmp_path).outcome, server.refusals) == ("resolved", [])


@pytest.mark.parametrize("arguments", [None, "", "null", {}])
def test_loose_calls_are_read(evaluate, tmp_path, arguments):
    fix = {"function": {"name": "edit", "arguments": FIX.arguments}, "id": None}
    compact = {"function": {"name": "compact", "arguments": arguments}, "id": ""}
    server = Provider([SUMMARY, (SUBMIT,)])
    loose = with_message(tool_calls=[fix, compact], finish="stop")
    evaluate(lambda path, body: server(path, body) if body["messages"][2:] else (200, loose))
    assert (the_episode(tmp_path).outcome, server.refusals) == ("resolved", [])


@pytest.mark.parametrize("opening", ["<think>", ""])
def test_inline_reasoning_is_never_a_summary(evaluate, tmp_path, opening):
    answers = [with_message(COMPACT, content=f"{opening}First.</think>")]
    answers += [
        with_message(content=f"{opening}{THOUGHT} and", finish="length"),
        with_message(COMPACT),
    ]
    answers += [
        with_message(content=f"{opening}{THOUGHT}</think>\n{SUMMARY}"),
        with_message(SUBMIT),
    ]
    _, requests = evaluate(answers)
    assert [compaction.accepted for compaction in the_episode(tmp_path).compactions] == [
        False,
        True,
    ]
    assert requests[-1]["messages"][-1]["content"].startswith(SUMMARY)
    assert THOUGHT not in json.dumps(requests[-1])


def test_a_call_that_the_server_took_from_reasoning_does_not_run(evaluate, tmp_path):
    evaluate(
        [with_message(bash("rm calc.py"), content="<think>I could"), with_message(FIX, SUBMIT)]
    )
    assert tool_results(the_episode(tmp_path)) == ["Edited.", "Submitted."]


WRITTEN_CALL = '<tool_call>\n{"name": "bash", "arguments": {"command": "rm calc.py"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("content", "calls", "used"),
    [
        (f"I will look once more.\n{WRITTEN_CALL}", (), False),
        ("I will look once more.", (bash("rm calc.py"),), False),
        ("# Auto Context Summary\n", (bash("rm calc.py"),), False),
        (f"{SUMMARY}\n{WRITTEN_CALL}", (), True),
        (f"Here it is.\n{SUMMARY}", (bash("rm calc.py"),), True),
        (SUMMARY + " It mishandles `</think>` and `<tool_call>{}`.", (), True),
    ],
)
def test_beside_a_call_a_summary_needs_its_heading_and_a_body(
    evaluate, tmp_path, content, calls, used
):
    evaluate(
        [with_message(COMPACT), with_message(*calls, content=content), with_message(FIX, SUBMIT)]
    )
    episode = the_episode(tmp_path)
    assert (episode.outcome, episode.compacted) == ("resolved", used)
    for rewrite in episode.rewrites:
        carried = rewrite.after[-1].content
        assert carried.startswith(SUMMARY) and "rm calc.py" not in carried
        assert ("mishandles `</think>` and `<tool_call>{}`." in carried) == (
            "mishandles" in content
        )


@pytest.mark.parametrize("count", [0, 1])
def test_counts_that_cannot_be_right_are_estimated(evaluate, tmp_path, count):
    def answer(path, body):
        calls = [bash("seq 400") if len(sizes) < 12 else SUBMIT] * (body["tool_choice"] == "auto")
        sizes.append(len(json.dumps(body)))
        usage = {"prompt_tokens": count, "completion_tokens": 0}
        return 200, with_message(*calls, content=None if calls else SUMMARY, usage=usage)

    sizes = []
    evaluate(answer, "context={strategy: threshold, window: 8192}")
    assert max(sizes) < 4 * 8192 and the_episode(tmp_path).compacted
    assert 4000 < the_arm(tmp_path)["peak_tokens"] <= 8192


@pytest.mark.parametrize(
    "extra", [{"total_tokens": 3520}, {"completion_tokens_details": {"reasoning_tokens": 3000}}]
)
def test_reasoning_that_is_counted_apart_is_paid_for(evaluate, tmp_path, extra):
    usage = {"prompt_tokens": 500, "completion_tokens": 20} | extra
    evaluate([with_message(SUBMIT, usage=usage)], "prices.preset=gpt-5.5")
    assert the_arm(tmp_path)["cost_usd"] == pytest.approx(0.0931)


@pytest.mark.parametrize(
    ("named", "fields", "next_prompt", "cached"),
    [
        (3000, {}, 4000, 520),
        (0, {}, 4000, pytest.approx(520, abs=25)),
        (3000, {"reasoning_content": "Sent back."}, 4000, 3520),
        (3000, {"reasoning_content": "Dropped by the server."}, 700, 520),
    ],
)
def test_only_what_the_next_prompt_holds_is_cached(
    evaluate, tmp_path, named, fields, next_prompt, cached
):
    usage = {"prompt_tokens": 500, "completion_tokens": 3020}
    usage["completion_tokens_details"] = {"reasoning_tokens": named}
    last = chat_response(SUBMIT, prompt_tokens=next_prompt)
    evaluate([with_message(bash("ls"), usage=usage, **fields), last])
    assert the_arm(tmp_path)["cached_tokens"] == cached


def test_openai_s_key_goes_to_openai_alone(evaluate, serve, monkeypatch, capsys):
    monkeypatch.setitem(os.environ, "OPENAI_API_KEY", "sk-secret")
    assert evaluate([(401, {})])[0] == 2
    assert "policy.api_key_env" in capsys.readouterr().err
    assert evaluate([chat_response(SUBMIT)], "policy.api_key_env=OPENAI_API_KEY")[0] == 0
    assert [key for _, key in serve.keys] == ["Bearer none", "Bearer sk-secret"]
    assert read_key(JudgeConfig()) == read_key(PolicyConfig(url="https://api.openai.com/v1")) != ""
    for url in ("https://api.openai.com.example.org/v1", "http://api.openai.com/v1"):
        assert read_key(PolicyConfig(url=url)) == read_key(JudgeConfig(url=url)) == ""
