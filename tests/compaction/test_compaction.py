import asyncio

import msgspec
import pytest
from contexts import assert_sound, words
from hypothesis import given, settings, strategies as st
from support import (
    COMPACT,
    FIX,
    SUBMIT,
    SUMMARY,
    TASK,
    asks_for_summary,
    bash,
    make_config,
    play,
    tool_results,
)

from autocompact.agent.scaffold import Scaffold
from autocompact.errors import UserError
from autocompact.records.segments import segments


def agent(chat, actions, summary=SUMMARY):
    queue = [*actions]

    def reply(request):
        return summary if asks_for_summary(chat, request) else queue.pop(0) if queue else SUBMIT

    return reply


async def opening_size(out, chat, **context):
    _, script = await play(out / "probe", chat, [SUBMIT], context=context)
    return len(script.requests[0].prompt)


async def test_the_model_compacts_and_goes_on_from_task_recent_turns_and_summary(tmp_path, qwen):
    actions = [bash("echo one"), bash("echo two"), bash("echo three"), COMPACT, FIX]
    episode, script = await play(tmp_path, qwen, agent(qwen, actions))
    calling, asking, after = script.requests[3:6]
    known = calling.prompt + script.ids(COMPACT)
    assert asking.prompt[: len(known)] == known
    context = episode.resolve(episode.exchanges[5].call.context)
    assert [m.content for m in context if m.role == "tool"] == ["two\n", "three\n"]
    assert context[:2] == episode.messages[:2]
    assert context[-1].content.startswith(SUMMARY)
    assert "echo one" not in qwen.decode(after.prompt)
    assert (episode.steps, episode.outcome) == (5, "resolved")


async def test_a_new_summary_replaces_the_old_one(tmp_path, qwen):
    replies = [bash("true"), COMPACT, "first note", bash("true"), COMPACT, "second note", SUBMIT]
    _, script = await play(tmp_path, qwen, replies)
    last = qwen.decode(script.requests[-1].prompt)
    assert "# Auto Context Summary\nsecond note" in last
    assert "first note" not in last


async def test_summary_ignored_leaves_the_summary_out(tmp_path, qwen):
    context = {"strategy": "summary_ignored"}
    episode, script = await play(tmp_path, qwen, [COMPACT, SUMMARY, SUBMIT], context=context)
    assert script.requests[2].prompt == script.requests[0].prompt
    assert episode.compacted


@pytest.mark.parametrize("summary", ["", "# Auto Context Summary", bash("touch made")])
async def test_an_unusable_summary_loses_no_history(tmp_path, qwen, summary):
    replies = [bash("echo fact"), COMPACT, summary, SUBMIT]
    episode, script = await play(tmp_path, qwen, replies, context={"keep_turns": 0})
    last = qwen.decode(script.requests[-1].prompt)
    assert "fact" in last
    assert "was not compacted" in last
    assert (episode.compacted, episode.patch) == (False, b"")


async def test_room_for_the_summary_is_kept_when_an_observation_fills_the_window(tmp_path, qwen):
    context = {"strategy": "threshold", "window": 4096, "summary_tokens": 512}
    context |= {"reply_tokens": 64, "observation_tokens": 4000}
    filler = 3400 - await opening_size(tmp_path, qwen, **context) - 50
    actions = [words(filler), words(600), FIX]
    episode, script = await play(tmp_path, qwen, agent(qwen, actions), context=context)
    before, asking = script.requests[1:3]
    assert 3380 <= len(before.prompt) <= 3420
    assert episode.compactions[0].tokens_before >= 4000
    assert asking.max_tokens == 512
    assert asking.prompt[: len(before.prompt)] == before.prompt
    assert_sound(episode, script, 4096)
    assert episode.outcome == "resolved"


@pytest.mark.parametrize(
    "actions", [[(bash("echo c1"), bash("echo c2")), COMPACT], [(bash("echo c1"), COMPACT)]]
)
async def test_a_call_and_its_results_stay_together(tmp_path, qwen, actions):
    episode, script = await play(tmp_path, qwen, agent(qwen, actions), context={"keep_turns": 1})
    carried = episode.resolve(episode.exchanges[-1].call.context)
    assert [m.role for m in carried[2:]] == ["assistant", "tool", "tool", "user"]
    assert_sound(episode, script, 32768)


async def test_compaction_that_does_not_help_is_not_repeated_without_end(tmp_path, qwen):
    context = {"strategy": "threshold", "force_at": 3000}
    padding = 2800 - await opening_size(tmp_path, qwen, **context)
    task = msgspec.structs.replace(TASK, statement=TASK.statement + " a" * padding)
    replies = agent(qwen, [(FIX, words(300))], summary=" b" * 400)
    episode, script = await play(tmp_path, qwen, replies, task, context=context)
    # A second request for a summary would itself be past the threshold.
    assert sum(asks_for_summary(qwen, request) for request in script.requests) == 1
    assert (episode.reason, episode.outcome) == ("compaction_loop", "resolved")


async def test_a_result_that_the_summary_could_not_see_is_carried(tmp_path, qwen):
    context = {"strategy": "threshold", "force_at": 2500, "keep_turns": 0}
    episode, _ = await play(
        tmp_path, qwen, agent(qwen, [words(1200), words(1201)]), context=context
    )
    [rewrite] = episode.rewrites
    assert rewrite.after[2:-1] == rewrite.before[-2:]


async def test_a_model_that_only_compacts_is_stopped(tmp_path, qwen):
    episode, _ = await play(tmp_path, qwen, agent(qwen, [COMPACT] * 9))
    assert (len(episode.compactions), episode.reason) == (2, "compaction_loop")


def test_a_prompt_at_the_trigger_is_refused_at_the_start(tmp_path, qwen):
    qwen.tokenizer.save_pretrained(tmp_path)
    config = make_config(tmp_path, policy={"model": str(tmp_path)}, context={"force_at": 3000})
    Scaffold(config).check_room([TASK])
    with pytest.raises(UserError, match=r"context\.force_at=3000 .* calc"):
        Scaffold(config).check_room([msgspec.structs.replace(TASK, statement=" a" * 3000)])


@pytest.mark.parametrize(
    ("strategy", "reason"), [("threshold", "submitted"), ("none", "window_full")]
)
async def test_a_huge_output_is_cut_and_counted_before_sampling(tmp_path, qwen, strategy, reason):
    context = {"strategy": strategy, "window": 8192, "summary_tokens": 512}
    context |= {"reply_tokens": 256, "observation_tokens": 1500}
    rest = (7000 - await opening_size(tmp_path, qwen, **context)) // 5 - 45
    actions = [*[words(rest)] * 5, bash("head -c 2000000 /dev/zero | tr '\\0' x")]
    episode, script = await play(tmp_path, qwen, agent(qwen, actions), context=context)
    assert 6950 <= len(script.requests[5].prompt) <= 7100
    output = tool_results(episode)[5]
    assert "[output cut]" in output
    assert 1450 <= len(qwen.encode_text(output)) <= 1500
    assert all(compaction.tokens_before >= 8450 for compaction in episode.compactions)
    assert episode.reason == reason
    assert_sound(episode, script, 8192)


async def test_usage_is_shown_only_when_switched_on(tmp_path, qwen):
    for shown in (False, True):
        context = {"strategy": "none", "window": 4096, "show_usage": shown}
        episode, script = await play(tmp_path / str(shown), qwen, [FIX, SUBMIT], context=context)
        assert (" of 4096 tokens]" in qwen.decode(script.requests[1].prompt)) == shown
    told = int(tool_results(episode)[0].split()[-4])
    assert 0 <= len(script.requests[1].prompt) - told < 25


CALLS = st.just(COMPACT) | st.integers(1, 900).map(words)
REPLIES = st.lists(CALLS, min_size=1, max_size=4).map(tuple) | st.sampled_from(["", " a" * 900])


@settings(max_examples=40)
@given(
    actions=st.lists(REPLIES, max_size=8),
    summary=st.sampled_from(["", SUMMARY, " b" * 900]),
    context=st.fixed_dictionaries(
        {
            "strategy": st.sampled_from(
                [
                    "threshold",
                    "interval",
                    "keep_last",
                    "learned",
                    "summary_ignored",
                    "mask_observations",
                ]
            ),
            "every": st.just(2),
            "window": st.integers(1500, 3000),
            "force_at": st.sampled_from([None, 1200, 1500]),
            "keep_turns": st.integers(0, 3),
            "show_usage": st.booleans(),
        }
    ),
)
def test_every_request_fits_and_every_sampled_token_is_trained_once(
    tmp_path_factory, qwen, actions, summary, context
):
    out, replies = tmp_path_factory.mktemp("run"), agent(qwen, actions, summary)
    episode, script = asyncio.run(play(out, qwen, replies, context=context))
    assert_sound(episode, script, context["window"])
    assert all(len(request.prompt) <= (context["force_at"] or 3000) for request in script.requests)
    trained = [
        (s.ids[: span.start], s.ids[span]) for s in segments(episode) for _, span in s.replies
    ]
    assert trained == [
        (r.prompt, p.ids) for r, p in zip(script.requests, script.pieces, strict=True)
    ]
