"""Forks: the same context ids and files as their parent had, and no effect on each other."""

import asyncio

import pytest
from images import IMAGE_TASK
from real_tasks import FLASK, UNLIMITED, recorded_runs, replies
from support import (
    COMPACT,
    FIX,
    PRACTICE,
    SUBMIT,
    SUMMARY,
    TASK,
    Script,
    asks_for_summary,
    bash,
    chat_response,
    make_config,
    play,
    tool_results,
)

from autocompact.agent.conversation import HELD
from autocompact.cli import main
from autocompact.errors import UserError
from autocompact.models.tokens import TokenPolicy
from autocompact.records.folder import journal_path, read_episodes
from autocompact.records.segments import segments
from autocompact.rollout.runner import Attempt, Origin, Runner
from testkit.tasks import local_task


async def forks(out, chat, parent, answer, cuts, task=TASK, compact=False, **settings):
    config, script = make_config(out, **settings), Script(chat, answer)
    runner, path = (
        Runner(config, TokenPolicy(chat, script, config.policy)),
        journal_path(out, parent),
    )
    attempts = [
        Attempt("fork", task.id, task, n, 0, Origin(path, calls, compact))
        for n, calls in enumerate(cuts)
    ]
    return await asyncio.gather(*map(runner.run, attempts)), script


def by_prompt(script):
    """A deterministic policy: it knows a reply only for the very ids and seed of the original."""
    pairs = zip(script.requests, script.pieces, strict=True)
    known = {(*request.prompt, request.seed): piece for request, piece in pairs}
    return lambda request: known[*request.prompt, request.seed]


def told(episode):
    return [(m.role, m.content, m.calls, m.ids) for m in episode.messages], episode.patch


async def test_a_fork_from_any_turn_repeats_the_original(tmp_path, qwen):
    moves = [bash("echo 1 > /tmp/note"), FIX, COMPACT, SUMMARY, "No call.", bash("cat /tmp/note")]
    parent, script = await play(tmp_path, qwen, [*moves, SUBMIT])
    found, again = await forks(tmp_path, qwen, parent.start.id, by_prompt(script), range(7))
    assert len(again.requests) == sum(range(8))
    for fork in found:
        assert told(fork) == told(parent) and fork.grade.resolved
        assert [each.ids for each in segments(fork)] == [each.ids for each in segments(parent)]
    with pytest.raises(UserError, match="has no turn 8"):
        await forks(tmp_path, qwen, parent.start.id, [], [7] * 8)


async def test_on_a_real_task_a_fork_repeats_the_remaining_turns_and_patch(tmp_path, qwen, backend):
    """A recorded run, with clocks and addresses taken out of what its commands print."""
    task, settings = local_task(FLASK), UNLIMITED | backend
    steady = r"{{ {}\n}} 2>&1 | sed -E 's/0x[0-9a-f]+|[0-9.]+s\b|[0-9]+:[0-9]+//g'".replace(
        r"\n", "\n"
    )
    moves = [
        move if move == SUBMIT else bash(steady.format(move.arguments["command"]))
        for move in replies(recorded_runs()[FLASK])
        if not isinstance(move, str) and move.arguments.get("command") != "pytest"
    ]
    moves[2:2] = [bash("echo outside > /tmp/note; git checkout -qb mine")]
    moves[-1:-1] = [bash("cat /tmp/note; git branch --show-current")]
    parent, script = await play(tmp_path, qwen, moves, task, **settings)
    cuts = [len(moves) // 2, len(moves) - 2]
    found, _ = await forks(
        tmp_path, qwen, parent.start.id, by_prompt(script), cuts, task, **settings
    )
    assert parent.grade.resolved and "outside\nmine\n" in tool_results(parent)
    assert [told(fork) for fork in found] == [told(parent)] * 2


async def test_forks_get_the_recorded_files_and_never_see_each_other(
    tmp_path, qwen, backend, daemon
):
    chance = bash("head -c 9 /dev/urandom | base64 | tee /tmp/luck > luck; cat luck")
    parent, _ = await play(tmp_path, qwen, [chance, SUBMIT], IMAGE_TASK, **backend)
    before = journal_path(tmp_path, parent.start.id).read_bytes()
    look = bash("echo x >> mine; echo x >> /tmp/mine; cat luck mine /tmp/mine /tmp/luck")

    def answer(request):
        return SUBMIT if "/tmp/mine" in qwen.decode(request.prompt) else look

    found, _ = await forks(tmp_path, qwen, parent.start.id, answer, [1] * 3, IMAGE_TASK, **backend)
    seen = [tool_results(fork)[1].split() for fork in found]
    assert [words[:3] for words in seen] == [[tool_results(parent)[0].strip(), "x", "x"]] * 3
    snapshots = backend["sandbox"]["backend"] == "docker"
    assert len({words[3] for words in seen}) == (1 if snapshots else 3)  # Times that it was rerun.
    assert daemon.api.images("autocompact/snapshot") == []
    assert journal_path(tmp_path, parent.start.id).read_bytes() == before


async def test_a_live_episode_is_forked_while_it_waits(tmp_path, qwen):
    waiting, path = asyncio.Event(), journal_path(tmp_path, "arm/calc.0")

    class Stalling(Script):
        async def sample(self, request):
            if self.requests:
                waiting.set()
                await asyncio.Event().wait()
            return await super().sample(request)

    config = make_config(tmp_path)
    runner = Runner(config, TokenPolicy(qwen, Stalling(qwen, [FIX]), config.policy))
    live = asyncio.create_task(runner.run(Attempt("arm", "calc", TASK, 0, 0)))
    await waiting.wait()
    with path.open("ab") as file:
        file.write(cut := b'[{"entry":"mess')
    [fork], _ = await forks(tmp_path, qwen, "arm/calc.0", [SUBMIT], [1])
    assert fork.grade.resolved and path.read_bytes().endswith(cut) and not live.done()
    live.cancel()
    await asyncio.wait([live])


@pytest.mark.parametrize("strategy", ["held", "threshold"])
async def test_a_fork_is_made_to_compact_once_and_a_held_one_never_chooses_to(
    tmp_path, qwen, strategy
):
    settings = {"context": {"strategy": strategy}}
    parent, _ = await play(tmp_path, qwen, [FIX, SUBMIT], **settings)
    moves = [*[COMPACT] * (11 if strategy == "held" else 0), SUBMIT]

    def answer(request):
        return SUMMARY if asks_for_summary(qwen, request) else moves.pop(0)

    [fork], script = await forks(
        tmp_path, qwen, parent.start.id, answer, [1], compact=True, **settings
    )
    assert len(fork.rewrites) == 1 and fork.grade.resolved and not moves
    assert tool_results(fork).count(f"Error: {HELD}") == (
        strategy == "held"
    )  # Eight draws, then a refusal.
    first, _ = segments(fork)
    assert first.ids == script.requests[0].prompt + script.pieces[0].ids
    assert len({request.seed for request in script.requests}) == len(script.requests)


def test_replay_continues_with_another_policy_and_strategy(tmp_path, serve, capsys, collection):
    parent = next(episode for episode in read_episodes(collection) if episode.compacted)
    bodies = []
    url = serve(
        lambda _, body: bodies.append(body) or (200, chat_response(SUBMIT, prompt_tokens=50))
    )
    words = ["replay", str(collection), parent.start.id, f"out={tmp_path}/chat", "--from", "2"]
    other = [
        f"policy={{backend: chat, model: m, url: '{url}'}}",
        "context={strategy: none, window: 999}",
    ]
    assert main([*words, *other]) == 0
    [[*_, call, result]] = [body["messages"] for body in bodies]
    assert call["tool_calls"][0]["id"] == result["tool_call_id"] != ""
    assert result["content"] == tool_results(parent)[0]
    assert "compact" not in str(bodies[0]["tools"])
    assert "turn 2\nsubmit()" in (said := capsys.readouterr().out) and "turn 1" not in said
    [fork] = read_episodes(tmp_path / "chat")
    assert not any(message.ids for message in fork.messages)
    assert main(["report", f"{tmp_path}/chat"]) == 0
    assert main([*words[:-1], "3", *other]) == 2 and "origin was" in capsys.readouterr().err
    assert main([*words[:-1], "99"]) == 2 and "from turn 1 to" in capsys.readouterr().err


def test_replay_with_the_run_s_own_model_and_seed_repeats_it(tmp_path):
    assert main(["run", "evaluate", *PRACTICE, "tasks.limit=1", f"out={tmp_path}"]) == 0
    [parent] = read_episodes(tmp_path)
    for _ in range(2):
        assert main(["replay", str(tmp_path), parent.start.id, "--from", "2", "repeats=2"]) == 0
    runs = [[*read_episodes(run)] for run in (tmp_path / "replays").iterdir()]
    assert [told(same) for same, _ in runs] == [told(parent)] * 2
    assert all(other.start.seed != parent.start.seed for _, other in runs)
