"""Every strategy in the real loop, with real embedding and LLMLingua models."""

import asyncio
import re

import msgspec
import pytest
from contexts import assert_sound, words
from hypothesis import given, settings, strategies as st
from real_tasks import recorded_runs
from support import (
    COMPACT,
    FIX,
    ROOT,
    SUBMIT,
    SUMMARY,
    TASK,
    asks_for_summary,
    bash,
    play,
    read_json,
)

from autocompact.analysis.figures import Arm, measure
from autocompact.analysis.summary import summarize
from autocompact.cli import main
from autocompact.compaction import STRATEGIES
from autocompact.compaction.mask_observations import MASK
from autocompact.compaction.rubric import RubricFile
from autocompact.config import Config, PricesConfig
from autocompact.episode import Message
from autocompact.errors import InfrastructureError, UserError
from autocompact.records.cost import payback_calls
from autocompact.records.folder import read_episodes
from autocompact.utils.files import read_settings

CONTINUE = "verdict: CONTINUE"
CODING = read_settings(ROOT / "configs/rubrics/coding.yaml", RubricFile)


def compress(quote, **answers):
    answers = {
        "phase_over": "yes",
        "summarizable": "yes",
        "progress": "yes",
        "stuck": "no",
    } | answers
    lines = [f'{name}: {answer} | "{quote}"' for name, answer in answers.items()]
    return "\n".join([*lines, "verdict: COMPRESS"])


def kind(chat, request):
    if "You compress" in chat.decode(request.prompt[:20]):
        return "compress"
    if "COMPRESS or CONTINUE" in chat.decode(request.prompt[-30:]):
        return "probe"
    return "summary" if asks_for_summary(chat, request) else "action"


def agent(chat, actions, verdicts=(), summary=SUMMARY):
    queues = {"action": [*actions], "probe": [*verdicts]}

    def reply(request):
        if (asked := kind(chat, request)) not in queues:
            return summary
        return queues[asked].pop(0) if queues[asked] else SUBMIT if asked == "action" else CONTINUE

    return reply


def shown(episode):
    """The tool results in the last request."""
    context = episode.resolve(episode.exchanges[-1].call.context)
    return [message.content.strip() for message in context if message.role == "tool"]


def echoes(*texts):
    return [bash(f"echo {text}") for text in texts]


CALLS = st.just(COMPACT) | st.integers(1, 500).map(words)
REPLIES = st.lists(CALLS, min_size=1, max_size=3).map(tuple) | st.sampled_from(["", " a" * 900])
# These two strategies load a model from the hub.
EVERY_STRATEGY = [
    pytest.param(name, marks=pytest.mark.system) if name in ("retrieval", "llmlingua") else name
    for name in STRATEGIES
]


@pytest.mark.parametrize("strategy", EVERY_STRATEGY)
@settings(max_examples=8)
@given(
    actions=st.lists(REPLIES, min_size=3, max_size=7),
    verdicts=st.lists(st.sampled_from([CONTINUE, compress("printf"), "", " b" * 900, FIX])),
    summary=st.sampled_from([SUMMARY, "", " b" * 900, FIX]),
    context=st.fixed_dictionaries(
        {
            "window": st.integers(1800, 4000),
            "force_at": st.sampled_from([None, 1700]),
            "keep_turns": st.integers(1, 3),
            "every": st.integers(1, 3),
            "compress": st.sampled_from(["history", "observation"]),
            "show_usage": st.booleans(),
        }
    ),
)
def test_the_task_is_kept_no_result_loses_its_call_and_every_request_fits(
    tmp_path_factory, qwen, strategy, actions, verdicts, summary, context
):
    context |= {"strategy": strategy, "backstop": 0.8, "retrieved_turns": 1, "probe_tokens": 100}
    context |= {
        "history_tokens": 900 if strategy == "llmlingua" else 300,
        "observation_threshold": 100,
    }
    out, replies = tmp_path_factory.mktemp("run"), agent(qwen, actions, verdicts, summary)
    episode, script = asyncio.run(play(out, qwen, replies, context=context))
    assert episode.grade
    episode.exchanges = [e for e in episode.exchanges if e.call.purpose != "compress"]
    assert_sound(episode, script, context["window"])


async def test_a_probe_and_its_summary_extend_the_request_before_and_continue_leaves_no_trace(
    tmp_path, qwen
):
    actions = echoes("first fact", "second fact", "third fact", "fourth fact")
    verdicts = [CONTINUE, "I cannot say.", compress("no such words"), compress("fourth fact")]
    context = {"strategy": "rubric", "every": 1}
    episode, script = await play(tmp_path, qwen, agent(qwen, actions, verdicts), context=context)
    requests, kinds = script.requests, [kind(qwen, request) for request in script.requests]
    assert kinds == ["action", "probe"] * 4 + ["summary", "action"]
    for number in (1, 3, 5, 7, 8):
        known = requests[number - 1].prompt + script.pieces[number - 1].ids
        assert requests[number].prompt[: len(known)] == known
    _, plain = await play(
        tmp_path / "plain", qwen, agent(qwen, actions), context={"strategy": "none"}
    )
    assert [(r.prompt, r.seed) for r in requests[0:8:2]] == [
        (r.prompt, r.seed) for r in plain.requests[:4]
    ]
    assert [message.author for message in episode.context[:3]] == [
        "harness",
        "harness",
        "compressor",
    ]
    verdicts = [exchange.verdict for exchange in episode.exchanges if exchange.verdict]
    assert verdicts == ["continue", "unreadable", "unsupported", "compress"]


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        (compress("3 passed in 0.1s"), "compress"),
        (compress('print("done")'), "compress"),
        (compress('print(\\"done\\")'), "compress"),
        (re.sub(r"(?m)^(\w+):", r"- **\1**:", compress("3 passed")).upper(), "unsupported"),
        (
            re.sub(r"(?m)^(\w+):", r"- **\1**:", compress("3 passed")).replace("\n", "\r\n"),
            "compress",
        ),
        (compress("3 passed", stuck="yes"), "unsupported"),
        (compress("4 passed"), "unsupported"),
        (compress("3"), "unsupported"),
        (compress(""), "unsupported"),
        ("verdict: COMPRESS", "unsupported"),
        (f"{compress('3 passed')}\n{CONTINUE}", "unreadable"),
        (CODING.probe(), "unreadable"),
    ],
)
def test_verdicts(reply, verdict):
    call = Message("assistant", "policy", "", (bash('python -c print("done")'),))
    trajectory = [call, Message("tool", "tool", "== 3 passed\n   in 0.1s ==")]
    assert CODING.judge(Message("assistant", "policy", reply), trajectory) == verdict


async def test_the_backstop_fires_and_a_one_sided_rubric_is_flagged(tmp_path, qwen):
    context = {"strategy": "rubric", "every": 1, "window": 10_000}
    episode, _ = await play(tmp_path, qwen, agent(qwen, [words(200)] * 14), context=context)
    [firing] = episode.compactions
    assert firing.trigger == "forced" and 3000 <= firing.tokens_before < 3300
    arm = Arm([measure(episode, Config())], {"calc": 1}, PricesConfig(), [])
    behaviour = summarize(arm)["behaviour"]
    assert (behaviour["probes"], behaviour["verdicts"]["continue"], behaviour["one_sided"]) == (
        13,
        1,
        True,
    )


async def test_interval_keep_last_and_masking(tmp_path, qwen):
    async def last_shown(strategy):
        context, actions = {"strategy": strategy, "every": 3}, echoes(*(n * 30 for n in "abcd"))
        episode, _ = await play(tmp_path / strategy, qwen, agent(qwen, actions), context=context)
        return [text if text == MASK else text[0] for text in shown(episode)]

    assert await last_shown("interval") == ["b", "c", "d"]
    assert await last_shown("keep_last") == ["c", "d"]
    assert await last_shown("mask_observations") == [MASK, MASK, "c", "d"]


@pytest.mark.system
async def test_retrieval_brings_back_the_turns_that_are_like_the_last(tmp_path, qwen):
    food = ["Bake the bread", "Boil potatoes in salted water", "Fry two eggs", "Roast a chicken"]
    cars = ["Change the tyres", "The engine needs oil", "Drive on the motorway", "Park the lorry"]
    actions = echoes(*food, *cars, "The brakes of the car squeak", "Cook a soup for dinner")
    episode, _ = await play(tmp_path, qwen, agent(qwen, actions), context={"strategy": "retrieval"})
    assert shown(episode) == [*food, "Cook a soup for dinner"]
    assert {*food} - {message.content.strip() for message in episode.rewrites[-1].before}


@pytest.mark.system
async def test_llmlingua_keeps_about_three_tenths_and_the_last_turn(tmp_path, qwen):
    text = (ROOT / "docs/architecture.md").read_text().replace("'", "") + "<|endoftext|>"
    actions = [bash(f"echo '{text}'"), *echoes("newest")]
    context = {"strategy": "llmlingua", "history_tokens": 500}
    episode, script = await play(tmp_path, qwen, agent(qwen, actions), context=context)
    opening = len(script.requests[0].prompt)
    [done] = episode.compactions
    assert 0.2 < (done.tokens_after - opening) / (done.tokens_before - opening) < 0.45
    assert shown(episode) == ["newest"]


@pytest.mark.system
async def test_llmlingua_takes_a_stretch_with_no_word_that_it_knows(tmp_path, qwen):
    context = {"strategy": "llmlingua", "history_tokens": 500}
    odd = bash("printf '\N{SLOTH} [PAD] %.0s' $(seq 520)"), bash("yes '' | head -1100")
    episode, _ = await play(tmp_path, qwen, agent(qwen, [odd, FIX]), context=context)
    assert episode.compacted


async def test_a_compressor_rewrites_the_history_or_an_observation_at_its_own_prices(
    tmp_path, qwen
):
    actions = [words(3000), words(1000), words(1100), FIX]
    episode, script = await play(
        tmp_path, qwen, agent(qwen, actions), context={"strategy": "guideline"}
    )
    assert [kind(qwen, r) for r in script.requests].index("compress") == 2
    assert SUMMARY in episode.context[2].content
    assert [len(text.split()) for text in shown(episode)] == [1000, 1100, 1]
    dear = msgspec.convert({"compressor": {"prices": {"output": 1e6}}}, Config)
    assert measure(episode, dear).cost_usd == len(script.pieces[2].ids)

    context = {"strategy": "guideline", "compress": "observation"}
    episode, _ = await play(tmp_path / "o", qwen, agent(qwen, actions), context=context)
    assert [text == SUMMARY for text in shown(episode)] == [True, False, True, False]


@pytest.mark.parametrize("strategy", ["rubric", "guideline"])
async def test_a_failure_at_any_call_repeats_no_other_call(tmp_path, qwen, strategy):
    context = {
        "strategy": strategy,
        "every": 1,
        "compress": "observation",
        "observation_threshold": 50,
    }
    script = [(words(100), words(101)), FIX], [compress("printf")]
    _, clean = await play(tmp_path, qwen, agent(qwen, *script), context=context)
    for failing in range(len(clean.requests)):
        answer, calls = agent(qwen, *script), iter(range(99))

        def reply(request, failing=failing, answer=answer, calls=calls):
            return InfrastructureError("lost") if next(calls) == failing else answer(request)

        _, broken = await play(tmp_path / f"{failing}", qwen, reply, context=context, retries=1)
        del broken.requests[failing]
        assert broken.requests == clean.requests


async def test_a_probe_that_passes_the_budget_is_the_last_call(tmp_path, qwen):
    replies = agent(qwen, echoes("a long fact"), [compress("a long fact")])
    settings = {"context": {"strategy": "rubric", "every": 1}, "prices": {"output": 1e6}}
    episode, script = await play(tmp_path, qwen, replies, limits={"usd": 40}, **settings)
    assert (episode.reason, len(script.requests)) == ("cost_limit", 2)


def test_payback_reproduces_the_published_table(capsys):
    assert main(["payback"]) == 0
    assert [line.split()[:5] for line in capsys.readouterr().out.splitlines()[1:]] == [
        ["glm-4.7-flash", "6.8", "4.3", "2.6", "45.2"],
        ["mimo-v2-flash", "5.7", "3.7", "2.4", "34.9"],
        ["minimax-m2.5", "6.8", "4.3", "2.6", "45.2"],
    ]
    assert main(["payback", "prices.input=1", "--length", "100", "--summary", "100"]) == 0
    assert "never" in capsys.readouterr().out
    assert payback_calls(PricesConfig(cached=1, output=10), 1100, 100, kept=500) == 2100 / 500


async def test_the_tail_guard_skips_what_cannot_pay_and_never_what_the_window_needs(tmp_path, qwen):
    async def triggers(name, steps, **context):
        context |= {"strategy": "interval", "every": 2, "summary_tokens": 100, "tail_guard": True}
        given = {
            "context": context,
            "limits": {"steps": steps},
            "prices": {"input": 1, "output": 4},
        }
        episode, _ = await play(tmp_path / name, qwen, agent(qwen, [words(1000)] * 2), **given)
        return [compaction.trigger for compaction in episode.compactions]

    # (2,600 x 0.2 + 100 x 4) / (2,000 x 0.2) is 2.3 calls.
    assert await triggers("three left", 5) == ["rule"]
    assert await triggers("two left", 4) == []
    assert await triggers("full", 3, window=2900, observation_tokens=1100) == ["forced"]


async def test_the_strategy_in_the_docs_works(tmp_path, qwen):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/strategies.md").read_text(), re.S)
    (tmp_path / "mine.py").write_text(code)
    actions = [bash("echo one"), bash("cat absent"), bash("echo two"), bash("false")]
    context = {"strategy": f"{tmp_path}/mine.py:ForgetFailures"}
    episode, _ = await play(tmp_path, qwen, agent(qwen, actions), context=context)
    assert shown(episode) == ["one", "two", "[exit code 1]"]


OWN = """
from msgspec.structs import replace
from autocompact.compaction import Strategy
class Own(Strategy):
    async def after_step(self, state):
        *task, reply, result = state.context
        return {}
"""


async def test_what_a_strategy_returns_is_checked(tmp_path, qwen):
    async def run(name, context):
        (tmp_path / f"{name}.py").write_text(OWN.format(context))
        settings = {"strategy": f"{tmp_path}/{name}.py:Own"}
        return await play(tmp_path / name, qwen, [FIX, SUBMIT], TASK, context=settings)

    for number, broken in enumerate(["[*task, result]", "[*task, reply]", "[reply, result]"]):
        with pytest.raises(UserError, match="returned a context that"):
            await run(f"broken{number}", broken)
    _, script = await run("edits", "[*task, replace(reply, content='Other words.'), result]")
    assert "Other words." in qwen.decode(script.requests[1].prompt)


def check_all_strategies(replayed, tmp_path, names, backend, *overrides):
    summary, sizes = replayed("compare_strategies", names, backend, *overrides, compact_every=15)
    arms = summary["arms"]
    run = read_json(tmp_path / "run/manifest.json")
    used = {settings["context"]["strategy"] for settings in run["arms"].values()}
    assert used == STRATEGIES.keys() - {"held"}
    assert all(
        (arm["errors"], arm["solved"]) == (0, arms["none"]["solved"]) for arm in arms.values()
    )
    assert all(arm["compacted"] for name, arm in arms.items() if name != "none")
    assert max(map(sum, sizes)) <= 131072
    assert {e.reason for e in read_episodes(tmp_path / "run")} == {"submitted"}
    for name, arm in arms.items():
        figures = (arm[key] for key in ("peak_tokens", "dependency", "cost_usd", "cache_hits"))
        print(name, *figures, arm["behaviour"]["firings"], arm["solved"])


@pytest.mark.slow
def test_one_command_compares_all_strategies_on_a_recorded_run(replayed, tmp_path):
    shorter = "arms.threshold.context.force_at=6000", "context.every=5"
    check_all_strategies(replayed, tmp_path, ["sympy__sympy-21847"], "chat", *shorter)


@pytest.mark.slow
@pytest.mark.timeout(7200)
def test_all_strategies_on_all_recorded_runs(replayed, tmp_path):
    check_all_strategies(replayed, tmp_path, [*recorded_runs()], "vllm")
