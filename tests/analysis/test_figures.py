"""Cost, dependency, and behaviour, against values worked out in other ways."""

import operator
from itertools import takewhile

import pytest
from support import COMPACT, FIX, SUBMIT, bash, play

from autocompact.analysis.figures import Arm, measure
from autocompact.analysis.summary import summarize
from autocompact.config import Config, PricesConfig
from autocompact.config.prompts import SUMMARY_HEADING
from autocompact.episode import Message, ToolCall, Usage
from autocompact.records.cost import ModelledCache

PRICES = PricesConfig(input=3, cached=0.5, output=15)
READ, LIST = bash("cat calc.py"), bash("seq 300")


def shared_ids(one, other):
    return len([*takewhile(bool, map(operator.eq, one, other, strict=False))])


def summary_of(*episodes):
    figures = [measure(episode, Config(prices=PRICES)) for episode in episodes]
    return summarize(Arm(figures, {"calc": len(figures)}, PRICES, []))


@pytest.mark.parametrize("strategy", ["learned", "keep_last"])
async def test_cost_and_dependency_equal_those_of_the_real_requests(tmp_path, qwen, strategy):
    replies = [READ, LIST, READ, COMPACT, f"{SUMMARY_HEADING}\nIn calc.py.", LIST, FIX, SUBMIT]
    replies[3:5] = replies[3:5] if strategy == "learned" else []
    episode, script = await play(tmp_path, qwen, replies, context={"strategy": strategy})
    served, usd, dependency = [], 0, 0
    for request, piece in zip(script.requests, script.pieces, strict=True):
        hit = max((shared_ids(request.prompt, ids) for ids in served), default=0)
        usd += ((len(request.prompt) - hit) * 3 + hit * 0.5 + len(piece.ids) * 15) / 1e6
        dependency += (len(request.prompt) + 2 * len(piece.ids)) * len(piece.ids) / 2
        served.append(request.prompt + piece.ids)
    found = measure(episode, Config(prices=PRICES))
    assert (found.dependency, found.peak_tokens) == (dependency, max(map(len, served)))
    # Two different replies begin with some equal ids, which only a cache of ids would hit.
    assert usd <= found.cost_usd <= usd * 1.03


def test_the_modelled_cache_by_hand():
    task, a, b, c, d, e, probe, no, summary = (
        Message("user", "tool", text) for text in "tabcdepns"
    )
    cache = ModelledCache()
    calls = [
        ([task], a, 100, 10, 0),
        ([task, a, b], c, 150, 10, 110),
        ([task, a, b, c, d, probe], no, 260, 5, 160),
        ([task, a, b, c, d], e, 200, 10, 200),  # All of it was in the probe's request.
        ([task, summary], no, 130, 10, 100),
        ([task, a, b, c, d, e, b], no, 250, 10, 210),  # Nothing is ever evicted.
        ([task, a, b, c, d, e, b, no, c, d, e], a, 350, 10, 260),
        ([task, a, b, c, d, e, b, no, c, b], a, 320, 10, 290),  # Half of its 60 uncounted tokens.
    ]
    for context, reply, size, output, hit in calls:
        assert cache.serve(context, reply, Usage(size, output, 7)) == Usage(size, output, hit)


async def test_behaviour(tmp_path, qwen):
    scratch = ToolCall("edit", {"path": "try.py", "old": "", "new": "import calc"})
    check = bash("cd /testbed && python try.py")
    replies = [READ, scratch, check, COMPACT, "It is in calc.py. Next I will fix it."]
    replies += [READ, bash("ls"), FIX, COMPACT, "I have edited something."]
    replies += [READ, check, bash("rm try.py"), COMPACT, "calc.py is mended.", SUBMIT]
    episode, _ = await play(tmp_path, qwen, replies, context={"keep_turns": 0})
    found = measure(episode, Config(prices=PRICES))
    assert [(f.phase, f.keeps_state, f.names_next) for f in found.firings] == [
        ("locating", True, True),
        ("editing", False, False),
        ("testing", True, False),
    ]
    behaviour = summary_of(episode)["behaviour"]
    assert behaviour["repeated_work"] == 1 / 5  # After the edit, reading again is no repeat.
    assert (behaviour["proactive"], behaviour["forced"], behaviour["near_limit"]) == (1, 0, 0)
    assert not behaviour["tracks_threshold"]


async def test_firings_that_track_the_threshold_are_flagged(tmp_path, qwen):
    async def flagged(name, sizes, **context):
        replies = [r for n in sizes for r in (bash(f"seq {n}"), COMPACT, "Done with it.")]
        context["keep_turns"] = 0
        settings = {"context": context, "edition": 1}  # The sizes below suit its short prompt.
        episode, _ = await play(tmp_path / name, qwen, [*replies, SUBMIT], **settings)
        assert [firing.compaction.trigger for firing in episode.rewrites] == ["model"] * 5
        return summary_of(episode)["behaviour"]["tracks_threshold"]

    assert not await flagged("varied", [10, 300, 600, 50, 450], force_at=3300)
    assert await flagged("late", [10, 600, 600, 50, 600], force_at=3300)
    assert await flagged("regular", [300, 310, 290, 305, 295])
