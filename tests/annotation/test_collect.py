"""From a judged episode to the ids that SFT trains on."""

import copy

import pytest
from support import COMPACT, FIX, SUBMIT, SUMMARY, Script, bash, play

from autocompact.agent.review import Verdict
from autocompact.annotation.judge import CheckedRules
from autocompact.annotation.protocol import Rules
from autocompact.annotation.select import Dropped, select
from autocompact.config import ContextConfig
from autocompact.errors import InfrastructureError
from autocompact.models.formats.chat import ChatFormat
from autocompact.records.examples import Example
from autocompact.trainer.sft_data import encode

KEEP = Verdict("fine")


class ScriptedJudge:
    def __init__(self, *verdicts):
        self.verdicts, self.seen = [*verdicts], []

    async def review(self, point, context, proposal):
        self.seen.append((point, [message.content for message in context]))
        verdict = self.verdicts.pop(0) if self.verdicts else KEEP
        if isinstance(verdict, Exception):
            raise verdict
        return verdict


async def judged(out, chat, proposals, judge=None, **settings):
    reviewer = CheckedRules(judge or ScriptedJudge(), Rules(ContextConfig(), len))
    settings = {"context": {"keep_turns": 0}, "judge": {"continuation_turns": 1}} | settings
    return await play(out, chat, proposals, reviewer=reviewer, **settings)


def encoded(episode, chat, **options):
    return [encode(item, chat, **options) for item in select(episode) if isinstance(item, Example)]


def trained_ids(rows):
    return [i for row in rows for i, flag in zip(row.ids, row.mask, strict=True) if flag]


def drops(episode):
    return [(d.example[-1], d.reason, d.turn) for d in select(episode) if isinstance(d, Dropped)]


async def corrected_episode(out, chat):
    proposals = [bash("echo explored"), bash("touch rejected"), "vague", bash("ls"), "?", SUBMIT]
    judge = ScriptedJudge(
        KEEP,
        Verdict("SECRET REASON", calls=(COMPACT,)),
        Verdict("SECRET REASON", SUMMARY),
        Verdict("SECRET REASON", calls=(FIX,)),
    )
    return *await judged(out, chat, proposals, judge), judge


async def test_only_the_final_action_runs_and_both_versions_are_stored(tmp_path, qwen):
    episode, script, judge = await corrected_episode(tmp_path, qwen)
    assert b"rejected" not in episode.patch
    assert episode.outcome == "resolved"
    trigger = episode.exchanges[1]
    assert episode.messages[trigger.call.reply].calls == (bash("touch rejected"),)
    assert (trigger.reply.author, trigger.review.reason) == ("judge", "SECRET REASON")
    points = [point for point, _ in judge.seen]
    assert points == ["trigger", "trigger", "summary", "continuation", "trigger", "trigger"]
    assert "explored" not in str(judge.seen[3:])
    prompts = "".join(qwen.decode(request.prompt) for request in script.requests)
    assert not any(text in prompts for text in ("rejected", "vague", "SECRET"))


async def test_sft_trains_on_the_corrected_trajectory_or_on_its_corrections(tmp_path, qwen):
    episode, script, _ = await corrected_episode(tmp_path, qwen)
    first, second = rows = encoded(episode, qwen)
    assert list(first.ids) == script.requests[2].prompt + script.ids(SUMMARY)
    assert list(second.ids) == script.requests[5].prompt + script.ids(SUBMIT)
    well_formed = [bash("echo explored"), COMPACT, SUMMARY, FIX, SUBMIT]
    assert trained_ids(rows) == [i for reply in well_formed for i in script.ids(reply)]
    corrections = encoded(episode, qwen, corrections_only=True)
    assert trained_ids(corrections) == [i for reply in well_formed[1:4] for i in script.ids(reply)]


async def test_trained_ids_are_the_rollout_s_whatever_the_template_would_write(tmp_path, qwen):
    split = qwen.encode_text("re") + qwen.encode_text("turn")
    untidy = (
        "Both.\n<function=bash>\n<parameter=command>echo 1</parameter></function>\n</tool_call> "
    )
    parallel = (bash("echo '<|im_end|>'"), bash("echo 2"))
    proposals = [untidy, split + Script(qwen, []).ids(parallel), bash("ls"), "vague", bash("pwd")]
    proposals += [(bash("echo 3"), COMPACT), f"\n{SUMMARY} ", (FIX, SUBMIT)]
    verdicts = [KEEP, KEEP, Verdict("r", calls=(COMPACT,)), Verdict("r", SUMMARY)]
    judge = ScriptedJudge(*verdicts, Verdict("r", "Twice.", (bash("echo a"), bash("echo b"))))
    episode, script = await judged(tmp_path, qwen, proposals, judge, context={"keep_turns": 2})
    rows, replies = encoded(episode, qwen), [exchange.reply.ids for exchange in episode.exchanges]
    assert [list(row.ids) for row in rows] == [
        script.requests[last].prompt + replies[last] for last in (3, 6, 7)
    ]
    assert trained_ids(rows) == [i for reply in replies for i in reply]
    assert (
        qwen.decode(rows[1].ids).count(untidy) == 1
    )  # Carried as it was sampled, and not trained.
    respelled = [qwen.reply(exchange.reply) != exchange.reply.ids for exchange in episode.exchanges]
    assert respelled[:2] == [True, True]


async def test_an_episode_of_another_tokenizer_or_template_is_tokenized_for_this_one(
    tmp_path, qwen, practice
):
    def content(episode, **options):
        return [(row.ids, row.mask, row.recorded) for row in encoded(episode, qwen, **options)]

    reworded = copy.copy(qwen.tokenizer)
    reworded.chat_template = "Hello." + reworded.chat_template
    native, _, _ = await corrected_episode(tmp_path / "native", qwen)
    for name, chat in (("tokenizer", practice), ("template", ChatFormat(reworded))):
        foreign, _, _ = await corrected_episode(tmp_path / name, chat)
        for only in (False, True):
            expected = [
                (ids, mask, False) for ids, mask, _ in content(native, corrections_only=only)
            ]
            assert content(foreign, corrections_only=only) == expected


LOOK, OTHER = bash("cat calc.py"), bash("ls")


@pytest.mark.parametrize(
    ("proposals", "verdicts", "expected"),
    [
        ([LOOK, COMPACT, SUMMARY, OTHER], [], []),
        (["no call", LOOK], [], [("0", "malformed_request", 1)]),
        ([LOOK, COMPACT, "no heading", OTHER], [], [("0", "malformed_summary", 3)]),
        ([LOOK, COMPACT, OTHER, OTHER], [], [("0", "malformed_summary", 3)]),
        ([LOOK, COMPACT, SUMMARY + " x" * 3000, OTHER], [], [("0", "malformed_summary", 3)]),
        ([LOOK, COMPACT, SUMMARY, COMPACT, SUMMARY, OTHER], [], [("1", "summary_loop", None)]),
        ([LOOK, COMPACT, SUMMARY, LOOK], [], [("1", "off_track_continuation", None)]),
        ([LOOK, FIX, COMPACT, SUMMARY, LOOK], [], []),
        (
            [LOOK, COMPACT, SUMMARY, OTHER],
            [KEEP] * 3 + [Verdict("lost", off_track=True)],
            [("1", "off_track_continuation", None)],
        ),
    ],
)
async def test_each_drop_has_its_reason(tmp_path, qwen, proposals, verdicts, expected):
    episode, _ = await judged(tmp_path, qwen, [*proposals, SUBMIT], ScriptedJudge(*verdicts))
    assert drops(episode) == expected


async def test_a_segment_of_malformed_replies_is_no_example(tmp_path, qwen):
    episode, _ = await judged(tmp_path, qwen, ["no call"], limits={"steps": 1})
    assert drops(episode) == [("0", "malformed_request", 1), ("0", "nothing_to_train", None)]


@pytest.mark.parametrize(
    "verdicts",
    [
        [KEEP, Verdict("no heading", "notes")],
        [KEEP, KEEP, Verdict("no call", "prose")],
        [KEEP, KEEP, KEEP, Verdict("no compaction", calls=(FIX,))],
    ],
)
async def test_a_verdict_outside_the_protocol_is_an_error_and_no_data(tmp_path, qwen, verdicts):
    proposals = [COMPACT, SUMMARY, LOOK, SUBMIT]
    episode, _ = await judged(tmp_path, qwen, proposals, ScriptedJudge(*verdicts))
    assert "broke the protocol" in episode.failures[0]
    assert (episode.outcome, encoded(episode, qwen)) == ("error", [])
    assert {reason for _, reason, _ in drops(episode)} == {"unfinished_episode"}


async def test_a_failed_judge_is_asked_again_without_a_new_proposal(tmp_path, qwen):
    judge = ScriptedJudge(InfrastructureError("down"))
    episode, script = await judged(tmp_path, qwen, [(FIX, SUBMIT)], judge, retries=1)
    assert (len(script.requests), episode.outcome) == (1, "resolved")
