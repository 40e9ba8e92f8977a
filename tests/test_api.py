"""The Python API: from a script, under a running event loop, and with `await`."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import closing

import pytest
from support import (
    COMPACT,
    FIX,
    PRACTICE,
    ROOT,
    SUBMIT,
    SUMMARY,
    TASK,
    chat_response,
    play,
    read_json,
    wait_until,
)

import autocompact
from autocompact import UserError
from autocompact.cli import main
from autocompact.errors import InfrastructureError
from autocompact.records.folder import is_live
from autocompact.trainer.checkpoints import saved_checkpoints
from autocompact.utils.stopping import handling_signals

FEW = [*PRACTICE, "tasks.limit=3", "repeats=4"]
ENDLESS = [*PRACTICE, "job=grpo", "grpo={steps: 999, batch_size: 1, group_size: 2}"]


@pytest.fixture(scope="module")
def evaluation(tmp_path_factory):
    return autocompact.run("evaluate", *FEW, {"out": tmp_path_factory.mktemp("run")})


def updates(out):
    return (
        len((out / "metrics.jsonl").read_text().splitlines())
        if (out / "metrics.jsonl").exists()
        else 0
    )


def test_every_public_name_is_there_and_importing_them_loads_no_heavy_library():
    code = (
        "import sys, autocompact; assert 'msgspec' not in sys.modules\n"
        "assert all(getattr(autocompact, name).__doc__ for name in dir(autocompact))\n"
        "assert not {'torch', 'ray', 'transformers'} & set(sys.modules)\n"
        "import autocompact.tasks.official, swebench.harness; swebench.harness.reporting"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    typed = re.findall(r"(\w+) as \1", (ROOT / "autocompact/__init__.py").read_text())
    assert sorted(typed) == dir(autocompact) and "open_run" in typed


def test_a_run_gives_its_summary_and_its_episodes(evaluation):
    run = autocompact.open_run(str(evaluation.path))
    assert run.summary == read_json(run.path / "summary.json") == evaluation.summary
    episodes = list(run.episodes())
    assert sum(e.reward for e in episodes) / 12 == run.summary["arms"]["default"]["solved_strict"]
    assert (run.arms, run.metrics, run.stages, run.config.repeats) == (["default"], [], {}, 4)
    assert run.episode(episodes[5].start.id).start == episodes[5].start
    assert run.describe() == evaluation.describe() and "default" in run.describe()
    with pytest.raises(UserError, match="no arm base, only default"):
        run.episodes("base")
    with pytest.raises(UserError, match="not a run folder"):
        autocompact.open_run(run.path / "episodes")


def test_a_run_s_samples_are_those_of_its_episodes_grouped_by_task(evaluation):
    def shorter(episode, reward):
        return -episode.output_tokens

    samples = list(evaluation.samples(reward=shorter))
    assert samples == autocompact.samples(evaluation.episodes(), shorter)
    assert sum(sum(s.loss_mask) for s in samples) == sum(
        e.output_tokens for e in evaluation.episodes()
    )
    advantages = [*{sample.episode: sample.advantage for sample in samples}.values()]
    assert any(advantages) and [sum(advantages[n : n + 4]) for n in (0, 4, 8)] == pytest.approx(
        [0] * 3, abs=1e-9
    )


async def test_samples_hold_the_sampler_s_own_ids_and_logprobs(tmp_path, qwen):
    won, script = await play(tmp_path, qwen, [FIX, COMPACT, SUMMARY, SUBMIT])
    lost, _ = await play(tmp_path, qwen, [SUBMIT], member=1)
    failed, _ = await play(tmp_path, qwen, [FIX, InfrastructureError("down")], member=2)
    first, second, third = autocompact.samples([won, lost, failed])
    assert [(s.episode, s.reward) for s in (first, second, third)] == [
        ("arm/calc.0", 1),
        ("arm/calc.0", 1),
        ("arm/calc.1", 0),
    ]
    assert first.advantage == second.advantage == -third.advantage == pytest.approx(0.5**0.5, 1e-4)
    assert autocompact.samples([won, lost], min_std=5)[0].advantage == 0.1
    prompt, reply = script.requests[-1].prompt, script.pieces[-1]
    assert second.ids == prompt + reply.ids
    assert second.loss_mask == [0] * len(prompt) + [1] * len(reply.ids)
    assert second.logprobs == [0] * len(prompt) + reply.logprobs


def test_episodes_without_sampled_ids_are_refused_as_samples(serve, collection):
    policy = {
        "backend": "chat",
        "model": "m",
        "url": serve(lambda *_: (200, chat_response(SUBMIT))),
    }
    for episodes in (
        autocompact.roll_out("evaluate", TASK, {"policy": policy}),
        autocompact.open_run(collection).episodes(),
    ):
        with pytest.raises(UserError, match="no log-probabilities"):
            autocompact.samples(episodes)


def test_one_task_is_rolled_out_as_in_an_evaluation_and_leaves_no_files(
    evaluation, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    episodes = autocompact.roll_out("evaluate", "practice-train-1", *FEW)
    stored = [e for e in evaluation.episodes() if e.start.task == "practice-train-1"]
    assert [s.ids for s in autocompact.samples(episodes)] == [
        s.ids for s in autocompact.samples(stored)
    ]
    assert len(episodes) == 4 and not os.listdir()
    with pytest.raises(UserError, match="has no absent"):
        autocompact.roll_out("quickstart", "absent")


@pytest.mark.parametrize("text", ["007", "null", "a: b # c", 'x"\\y', "é😀", ""])
def test_text_in_a_mapping_stays_as_it_is(text, tmp_path):
    settings = {
        "out": tmp_path,
        "prices.source": text,
        "context.options": {"a": [text, 1e-7, None, True]},
    }
    config = autocompact.run("evaluate", *PRACTICE, "tasks.limit=1", settings).config
    assert (config.prices.source, config.context.options) == (text, settings["context.options"])


async def test_all_of_it_works_under_a_running_event_loop(tmp_path):
    words = [*PRACTICE, "tasks.limit=1"]
    assert autocompact.run("evaluate", *words, f"out={tmp_path}/a").summary["job"] == "evaluate"
    assert main(["run", "evaluate", *words, f"out={tmp_path}/b"]) == 0
    run, [episode] = await asyncio.gather(
        autocompact.run_async("evaluate", *words, f"out={tmp_path}/c"),
        autocompact.roll_out_async("evaluate", "practice-train-0", *PRACTICE),
    )
    assert [e.output_tokens for e in run.episodes()] == [episode.output_tokens]
    with pytest.raises(UserError, match="unknown key"):
        await autocompact.run_async("evaluate", *words, "sed=1")


async def test_a_cancelled_job_saves_its_work_before_the_await_ends(tmp_path):
    job = asyncio.create_task(autocompact.run_async("evaluate", *ENDLESS, {"out": tmp_path}))
    await asyncio.to_thread(wait_until, lambda: updates(tmp_path) or job.done(), 120)
    job.cancel()
    with pytest.raises(asyncio.CancelledError):
        await job
    assert not is_live(tmp_path) and int(saved_checkpoints(tmp_path)[-1].name) == updates(tmp_path)


def test_an_interrupt_in_a_notebook_stops_the_job_and_saves_it(tmp_path):
    async def cell():
        with pytest.raises(KeyboardInterrupt):
            autocompact.run("evaluate", *ENDLESS, {"out": tmp_path})

    def interrupt():
        wait_until(lambda: updates(tmp_path), 120)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with handling_signals(), closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(cell())
    assert not is_live(tmp_path) and int(saved_checkpoints(tmp_path)[-1].name) == updates(tmp_path)
