"""Each extension point, as a name in a recipe and as an object in Python."""

import math
import re
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
from own_parts import PARTS, Stamp
from own_runs import given_as, run_with_own_parts
from support import (
    COMPACT,
    FIX,
    PRACTICE,
    ROOT,
    SUBMIT,
    SUMMARY,
    TASK,
    bash,
    chat_response,
    play,
    tool_results,
    weigh,
)

import autocompact
from autocompact import Agent, Grade, InlineFiles, Task, Tool, ToolCall, UserError
from autocompact.errors import InfrastructureError
from autocompact.rl.metrics import describe
from autocompact.utils import plugins

OWN = f"{ROOT}/tests/own_parts.py"
FORGETTING = {"strategy": f"{OWN}:Forgetting"}
GRPO = [*PRACTICE, "job=grpo", "grpo={steps: 1, batch_size: 2, group_size: 4, max_staleness: 0}"]


def forget(turns):
    return ToolCall("forget", {"turns": turns})


@pytest.fixture
def try_one(serve):
    """Rolls out one task against a model that makes these calls."""

    def roll_out(overrides, *calls, task=TASK):
        replies = [*calls, SUBMIT]
        url = serve(lambda *_: (200, chat_response(replies.pop(0))))
        policy = {"backend": "chat", "model": "m", "url": url}
        return autocompact.roll_out("evaluate", task, {"policy": policy, "retries": 0}, overrides)[
            0
        ]

    return roll_out


@pytest.mark.parametrize("job", ["evaluate", "collect"])
@pytest.mark.parametrize("form", ["files", "objects"])
def test_all_parts_work_together_and_the_run_resumes(form, job, tmp_path, serve, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = run_with_own_parts(form, job, tmp_path, serve).summary
    asked = len(serve.keys)
    assert run_with_own_parts(form, job, tmp_path, serve).summary == first
    assert len(serve.keys) == asked


@pytest.mark.parametrize("form", ["files", "objects"])
def test_grpo_trains_on_an_own_reward_and_loss(form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reward, loss = (
        {key: name} for key, name in [("grpo.reward", "by_length"), ("grpo.loss", "doubled")]
    )
    same = [*GRPO, "policy.batch_size=1", given_as(form, reward, tmp_path)]
    plain = autocompact.run("evaluate", *same, "out=plain")
    run = autocompact.run("evaluate", *same, given_as(form, loss, tmp_path), "out=own")
    [update], rewards = run.metrics, [e.reward - e.output_tokens / 100 for e in run.episodes()]
    assert update["group_rewards"] == [rewards[:4], rewards[4:]]
    assert update["shaped_reward"] == pytest.approx(sum(rewards) / 8)
    assert update["grad_norm"] == pytest.approx(2 * plain.metrics[0]["grad_norm"], rel=1e-3)
    assert update["grad_norm"] > 0
    (tmp_path / "mine.py").unlink()  # The samples have the rewards that were trained on.
    assert [*{s.episode: s.reward for s in run.samples()}.values()] == rewards


@pytest.mark.parametrize("value", [math.nan, None, "1"])
def test_a_reward_that_is_no_number_stops_the_run(value, tmp_path):
    with pytest.raises(UserError, match=r"grpo.reward gave .* for train/"):
        autocompact.run("evaluate", *GRPO, {"out": tmp_path, "grpo.reward": lambda *_: value})


async def awaited(episode, reward):
    return reward


@pytest.mark.parametrize(("reward", "words"), [(lambda episode: 1, "too many"), (awaited, "async")])
def test_a_reward_of_the_wrong_form_is_refused_before_any_episode(reward, words, tmp_path):
    with pytest.raises(UserError, match=rf"function of \(episode, reward\).*{words}"):
        autocompact.run("evaluate", *GRPO, {"out": tmp_path, "grpo.reward": reward})
    assert not [*tmp_path.iterdir()]


def test_a_reward_can_be_mended_until_an_update_has_used_it(tmp_path):
    def train(reward):
        return autocompact.run("evaluate", *GRPO, {"out": tmp_path, "grpo.reward": reward})

    with pytest.raises(AttributeError):
        train(lambda episode, reward: episode.absent)
    assert train(lambda episode, reward: 3).metrics[0]["shaped_reward"] == 3
    with pytest.raises(UserError, match=r"cannot be resumed \(grpo.reward was"):
        train(lambda episode, reward: 4)


def test_a_loss_that_is_already_a_mean_stops_the_run(tmp_path):
    with pytest.raises(UserError, match="one loss for each token"):
        autocompact.run(
            "evaluate", *GRPO, {"out": tmp_path, "grpo.loss": lambda t: t.logprobs.mean()}
        )


async def test_a_strategy_s_tool_opens_a_segment_and_each_token_is_trained_once(tmp_path, qwen):
    replies = [bash("echo one"), forget(2), (forget(1), FIX), forget(1), COMPACT, SUMMARY, SUBMIT]
    episode, script = await play(tmp_path, qwen, replies, context=FORGETTING)
    assert episode.reward == 1 and episode.steps == 5
    assert tool_results(episode)[:2] == ["one\n[step 1]", "There are 1 turns.[step 2]"]
    assert [c.trigger for c in episode.compactions] == ["model"] * 3
    first, second, _ = ([m.calls for m in r.after if m.calls] for r in episode.rewrites)
    # A reply stays only if it did something besides rewriting the context.
    assert (first, second) == ([(forget(2),), (forget(1), FIX)], [(forget(1), FIX)])
    other, _ = await play(tmp_path, qwen, [SUBMIT], member=1, context=FORGETTING)
    metrics = describe([[episode]], 0, 0)
    assert metrics["tokens_call"] == sum(len(script.ids(reply)) for reply in replies[2:5])
    assert metrics["compaction_position"] == pytest.approx((3 + 4 + 6) / 7 / 3)
    *samples, _ = weigh([[episode, other]])[0]
    trained = [i for s in samples for i, bit in zip(s.ids, s.loss_mask, strict=True) if bit]
    assert len(samples) == 4 and trained == [i for reply in replies for i in script.ids(reply)]


async def test_an_own_tool_is_run_again_to_rebuild_the_sandbox(tmp_path, qwen):
    agent, stamp = {"tools": [f"{OWN}:Stamp"]}, ToolCall("stamp", {"word": "kept"})
    broken, _ = await play(tmp_path, qwen, [stamp, InfrastructureError("down")], agent=agent)
    episode, _ = await play(tmp_path, qwen, [bash("cat stamp"), SUBMIT], agent=agent)
    assert broken.reward is None and tool_results(episode)[1] == "kept"
    names = [tool["function"]["name"] for tool in episode.start.tools]
    assert names == ["bash", "edit", "stamp", "compact", "submit"]


class Typed(Tool):
    name, read_only = "typed", True
    parameters = {
        "n": {"type": "number", "minimum": 0},
        "side": {"type": "string", "enum": ["left"]},
        "path": {"type": "array"},
    }

    async def run(self, context, n, side="left", path=()):
        return n if n == 7 else f"{n} {side} {len(path)}"


def test_arguments_are_held_to_the_schema(try_one):
    arguments = (
        {"n": 1},
        {"n": 0.5, "path": [1]},
        {"n": True},
        {"n": 1, "side": "up"},
        {},
        {"n": -1},
    )
    episode = try_one({"agent.tools": [Typed()]}, *(ToolCall("typed", each) for each in arguments))
    assert tool_results(episode)[:-1] == [
        "1 left 0",
        "0.5 left 1",
        "Error: `n` must be of type number.",
        "Error: `side` must be one of left.",
        "Error: `n` is missing. Call it as typed(n, side, path).",
        "Error: `n` must be at least 0.",
    ]


def test_a_fault_in_a_tool_is_an_error_and_never_a_zero(try_one):
    with pytest.raises(UserError, match=r"all 1 episodes failed.*must return a str, not int"):
        try_one({"agent.tools": [Typed]}, ToolCall("typed", {"n": 7}))


def test_a_grader_can_build_on_the_standard_one(try_one):
    class NoScratchFiles:
        async def grade(self, submission):
            tested = await submission.standard.grade(submission)
            return Grade(tested.resolved and b"new file" not in submission.patch)

    grades = [
        try_one({"grader": NoScratchFiles()}, FIX, *more).grade for more in ([], [bash(">x")])
    ]
    assert [(grade.resolved, grade.official) for grade in grades] == [(True, True), (False, False)]


def like_typed(**changes):
    return {"agent.tools": [type("Mine", (Typed,), changes)]}


def grading(result):
    async def grade(self, submission):
        return result

    return {"grader": type("Mine", (), {"grade": grade})}


class Quitter(Agent):
    async def run(self, conversation, toolbox):
        await conversation.next_reply()


class Forgetful(Agent):
    async def run(self, conversation, toolbox):
        await conversation.next_reply()
        await conversation.answer([])


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (like_typed(name="bash"), "`bash` is taken"),
        (like_typed(name="my tool"), "needs a `name`"),
        (like_typed(run=lambda self, context: ""), "needs an `async def run`"),
        (like_typed(run=Tool.run), "needs an `async def run`"),
        (like_typed(parameters={"m": "?"}), "must take a context and its `parameters`"),
        (like_typed(parameters={"n": {}}), "needs a `type`"),
        ({"agent.tools": ["absent.py:Mine"]}, "agent.tools: cannot load absent.py:Mine"),
        ({"agent.tools": [f"{OWN}:Absent"]}, "defines no Absent"),
        ({"agent.tools": [f"{OWN}:stamp"]}, "did you mean Stamp?"),
        (like_typed(parameters={"n": int}), "needs a `type`"),
        (like_typed(parameters={"type": "object"}), "write parameters = "),
        (like_typed(parameters={"word": "?", "times": "?"}, run=Stamp.run), "which is no string"),
        ({"tools": ["a.py:B"]}, "did you mean agent.tools?"),
        ({"agent.tools": ["recall"]}, "must have the form FILE.py:Name"),
        ({"agent.tools": [f"{OWN}:Forget"]}, "must be Tool objects"),
        ({"agent.loop": Typed}, "no subclass of autocompact's Agent"),
        ({"agent.loop": Quitter}, "returned in mid-episode"),
        ({"agent.loop": Forgetful}, "0 results for 1 calls"),
        ({"grader": Typed}, "has no `grade` method"),
        ({"grader": Grade}, "name an instance of it"),
        (grading(True), "must return a Grade, not bool"),
        (grading(Grade(0.5)), "wrong type"),
        ({"sandbox.backend": "modal"}, "use auto, docker, bubblewrap, apptainer, or FILE.py:Name"),
        ({"context.strategy": Typed()}, "give the class"),
        ({"seed": Typed()}, "seed cannot be a Typed"),
    ],
)
def test_a_faulty_part_is_refused_by_name(try_one, overrides, words):
    with pytest.raises(UserError, match=re.escape(words)):
        try_one(overrides)


@pytest.mark.parametrize(
    ("task", "words"),
    [
        (Task("../up", "Do it.", InlineFiles({})), "the id '../up'"),
        (Task("a", "Do it.", "python:3"), "`repository` must be"),
        (Task("a", "Do it.", InlineFiles({})), "needs `fail_to_pass`"),
    ],
)
def test_a_faulty_task_is_refused(try_one, task, words):
    with pytest.raises(UserError, match=re.escape(words)):
        try_one({}, task=task)


@pytest.mark.parametrize("key", ["agent.tools", "agent.loop", "grader", "sandbox.backend"])
def test_a_run_is_not_resumed_with_a_changed_or_a_new_part(key, tmp_path, try_one):
    own = {key: f"{tmp_path}/{given_as('files', PARTS, tmp_path)[key]}"}
    try_one({"out": tmp_path / "plain", "limits.steps": 1})
    try_one({"out": tmp_path / "own", "limits.steps": 1} | own)
    (tmp_path / "mine.py").write_text((tmp_path / "mine.py").read_text() + "# An edit.")
    for out in ("plain", "own"):
        with pytest.raises(UserError, match=f"cannot be resumed .*{key} was"):
            try_one({"out": tmp_path / out, "limits.steps": 1} | own)


def test_an_edit_to_the_file_does_not_reach_a_running_job(tmp_path, serve):
    def edit_it(path, body):
        mine.write_text(mine.read_text().replace("Write the word", "Edited"))
        return 200, chat_response(SUBMIT)

    (mine := tmp_path / "mine.py").write_text(Path(OWN).read_text())
    policy = {"backend": "chat", "model": "m", "url": serve(edit_it)}
    given = {"policy": policy, "tasks.source": [TASK], "agent.tools": [f"{mine}:Stamp"]}
    for out, words in [("first", "Write the word"), ("second", "Edited")]:
        run = autocompact.run("evaluate", given, "arms={a: {}, b: {}}", {"out": tmp_path / out})
        assert [words in str(episode.start.tools) for episode in run.episodes()] == [True, True]


@dataclass
class Scaled:
    factor: float

    def __call__(self, episode, reward):
        return self.factor * reward


def fingerprint(thing):
    with plugins.named(thing) as name:
        return plugins.fingerprint(name)


def test_an_object_counts_by_its_code_and_its_public_settings():
    def closure(factor):
        return lambda episode, reward: factor * reward

    def with_key(key):
        (made := Scaled(1))._key = key
        return made

    makers = [Scaled, closure, lambda x: partial(max, x), lambda x: Scaled(x).__call__]
    makers += [lambda x: type("Mine", (Typed,), {"description": str(x)})]
    makers += [lambda x: eval(f"lambda reward: reward - {x}"), lambda x: [TASK] * x]
    for make in makers:
        assert fingerprint(make(1)) == fingerprint(make(1)) != fingerprint(make(2))
    assert fingerprint(with_key("a")) == fingerprint(with_key("b"))


def test_another_process_gives_an_object_the_same_fingerprint():
    code = (
        "import own_parts as o; from autocompact.utils.plugins import *\n"
        "for thing in (o.Stamp(), o.Forgetting, o.doubled, lambda x: x in {'a', 'b'}):\n"
        "    with named(thing) as name: print(fingerprint(name))"
    )
    ask = partial(subprocess.check_output, [sys.executable, "-c", code], cwd=ROOT / "tests")
    assert ask() == ask()


def test_a_file_with_a_byte_order_mark_and_a_dataclass_loads(tmp_path):
    text = "from dataclasses import dataclass\n@dataclass\nclass A:\n    x: 'int' = 3\n"
    (tmp_path / "mine.py").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert plugins.load(f"{tmp_path}/mine.py:A", "key")().x == 3
