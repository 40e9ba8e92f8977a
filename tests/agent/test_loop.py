import re

import pytest
from support import COMPACT, FIX, SUBMIT, SUMMARY, bash, play, tool_results

from autocompact.analysis.figures import measure
from autocompact.config import Config
from autocompact.episode import Interim, ToolCall
from autocompact.errors import InfrastructureError, UserError
from autocompact.records.folder import journal_path
from autocompact.records.journal import Journal, read_episode, read_grade


@pytest.mark.parametrize(
    ("reply", "advice"),
    [
        ("All done.", "called no tool"),
        (ToolCall("python", {"code": "1"}), "The tools are bash, edit, compact, submit"),
        (ToolCall("bash"), "`command` is missing"),
        (ToolCall("submit", {"now": "yes"}), "`now` is not an argument"),
        (bash("echo \0"), "NUL"),
        ((bash("touch made"), ToolCall("edit"), SUBMIT), "`path` is missing"),
        ("<tool_call>\n<function=bash>\nls\n</tool_call>", "<parameter=NAME>"),
    ],
)
async def test_a_malformed_call_gets_advice_and_runs_nothing(tmp_path, qwen, reply, advice):
    episode, script = await play(tmp_path, qwen, [reply, FIX, SUBMIT])
    assert advice in qwen.decode(script.requests[1].prompt[len(script.requests[0].prompt) :])
    assert b"made" not in episode.patch
    assert (episode.steps, episode.outcome) == (3, "resolved")


@pytest.mark.parametrize(
    ("limits", "reason"),
    [
        ({"steps": 3}, "step_limit"),
        ({"tokens": 70}, "token_limit"),
        ({"seconds": 0.5}, "time_limit"),
    ],
)
async def test_a_limit_is_named_and_the_patch_still_graded(tmp_path, qwen, limits, reason):
    episode, _ = await play(tmp_path, qwen, [FIX, *[bash("sleep 0.3")] * 9], limits=limits)
    assert (episode.reason, episode.outcome) == (reason, "resolved")
    assert episode.output_tokens <= limits.get("tokens", 1000)


async def test_nothing_runs_after_submit(tmp_path, qwen):
    episode, _ = await play(tmp_path, qwen, [(SUBMIT, FIX)])
    assert (episode.patch, episode.outcome) == (b"", "unresolved")


async def test_without_the_tool_compact_is_neither_offered_nor_run(tmp_path, qwen):
    episode, script = await play(tmp_path, qwen, [COMPACT, SUBMIT], context={"strategy": "none"})
    assert "compact" not in qwen.decode(script.requests[0].prompt)
    assert "There is no tool `compact`" in tool_results(episode)[0]


async def test_a_failed_sampler_is_retried_and_then_scores_nothing(tmp_path, qwen):
    down = InfrastructureError("down")
    episode, _ = await play(tmp_path, qwen, [FIX, down, down], retries=1)
    assert (episode.outcome, episode.reward, episode.failures) == ("error", None, ["down"] * 2)
    episode, _ = await play(tmp_path, qwen, [bash("cat calc.py"), SUBMIT])
    assert "a + b" in tool_results(episode)[1]
    assert episode.outcome == "resolved"


async def test_an_episode_continues_from_every_point_of_its_journal(tmp_path, qwen):
    replies = [bash("echo x >> log"), FIX, COMPACT, SUMMARY, bash("echo y >> log; cat log"), SUBMIT]
    whole, original = await play(tmp_path / "whole", qwen, replies)
    lines = journal_path(tmp_path / "whole", whole.start.id).read_bytes().splitlines(True)
    for kept in range(len(lines) + 1):
        path = journal_path(tmp_path / str(kept), whole.start.id)
        path.parent.mkdir(parents=True)
        torn = lines[kept][:25] if kept < len(lines) else b""
        path.write_bytes(b"".join(lines[:kept]) + torn)
        stored = read_episode(path)
        done = len(stored.exchanges) if stored else 0
        _, script = await play(tmp_path / str(kept), qwen, replies[done:])
        assert script.requests == original.requests[done:]
        episode = read_episode(path)
        assert (episode.patch, episode.outcome) == (whole.patch, "resolved")
        assert [e.call.prompt_ids for e in episode.exchanges] == [
            e.call.prompt_ids for e in whole.exchanges
        ]


@pytest.mark.parametrize(
    ("content", "fault"), [('[{"entry":"start","format":99}]\n', "format 99"), ("]\n", "damaged")]
)
def test_a_journal_that_cannot_be_read_is_named(tmp_path, content, fault):
    (tmp_path / "e.jsonl").write_text(content)
    with pytest.raises(UserError, match=fault):
        read_episode(tmp_path / "e.jsonl")


async def test_a_grade_is_read_from_the_journal_s_end_wherever_a_kill_cut_it(tmp_path, qwen):
    episode, _ = await play(tmp_path, qwen, [FIX, SUBMIT])
    path = journal_path(tmp_path, episode.start.id)
    Journal(path, episode.start).commit(Interim(1, False, False))
    skimmed, whole = read_episode(path, skim=True), path.read_bytes()
    assert measure(skimmed, Config()) == measure(episode, Config())
    assert read_grade(path) == episode.grade and episode.grade.resolved
    for size in {*range(0, len(whole), 97), *(m.end() for m in re.finditer(b"\n", whole))}:
        path.write_bytes(whole[:size])
        assert read_grade(path) == getattr(read_episode(path), "grade", None)
