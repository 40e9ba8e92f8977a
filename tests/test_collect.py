import pytest
from support import COMPACT, FIX, SUBMIT, SUMMARY, bash, play

from autocompact.collect.judge import Verdict, reviewer
from autocompact.errors import InfrastructureError
from autocompact.train.sft import examples

KEEP = Verdict("fine")


class ScriptedJudge:
    def __init__(self, *verdicts):
        self.verdicts, self.seen = [*verdicts], []

    async def review(self, point, context, proposal):
        self.seen.append((point, [message.content for message in context]))
        verdict = self.verdicts.pop(0)
        if isinstance(verdict, Exception):
            raise verdict
        return verdict


async def corrected_episode(out, chat):
    proposals = [bash("echo explored"), bash("touch rejected"), "vague", bash("ls"), "?", SUBMIT]
    judge = ScriptedJudge(
        KEEP,
        Verdict("SECRET REASON", calls=(COMPACT,)),
        Verdict("SECRET REASON", SUMMARY),
        Verdict("SECRET REASON", calls=(FIX,)),
        KEEP,
        KEEP,
    )
    context = {"keep_turns": 0}
    episode, script = await play(out, chat, proposals, reviewer=reviewer(judge, 1), context=context)
    return episode, script, judge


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


async def test_sft_trains_on_the_corrected_trajectory_as_the_policy_saw_it(tmp_path, qwen):
    episode, script, _ = await corrected_episode(tmp_path, qwen)
    first, second = rows = examples([episode], qwen)
    assert first.ids == script.requests[2].prompt + script.ids(SUMMARY)
    assert second.ids == script.requests[5].prompt + script.ids(SUBMIT)
    trained = [i for row in rows for i, weight in zip(row.ids, row.weights, strict=True) if weight]
    well_formed = [bash("echo explored"), COMPACT, SUMMARY, FIX, SUBMIT]
    assert trained == [i for reply in well_formed for i in script.ids(reply)]


async def test_an_episode_of_another_tokenizer_is_tokenized_for_this_one(tmp_path, qwen, practice):
    native, _, _ = await corrected_episode(tmp_path / "native", qwen)
    foreign, _, _ = await corrected_episode(tmp_path / "foreign", practice)
    assert examples([foreign], qwen) == examples([native], qwen)


@pytest.mark.parametrize(
    "verdicts",
    [
        [Verdict("no compaction yet", calls=(FIX,))],
        [KEEP, Verdict("no heading", "notes")],
        [KEEP, KEEP, Verdict("no call", "prose")],
    ],
)
async def test_a_verdict_outside_the_protocol_is_an_error_and_no_data(tmp_path, qwen, verdicts):
    review = reviewer(ScriptedJudge(*verdicts), 1)
    episode, _ = await play(tmp_path, qwen, [COMPACT, SUMMARY, SUBMIT], reviewer=review)
    assert "broke the protocol" in episode.failures[0]
    assert (episode.outcome, examples([episode], qwen)) == ("error", [])


async def test_a_failed_judge_is_asked_again_without_a_new_proposal(tmp_path, qwen):
    review = reviewer(ScriptedJudge(InfrastructureError("down"), KEEP), 1)
    episode, script = await play(tmp_path, qwen, [(FIX, SUBMIT)], reviewer=review, retries=1)
    assert (len(script.requests), episode.outcome) == (1, "resolved")
