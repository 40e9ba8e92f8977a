"""Runs that each release stored are opened and resumed by today's code."""

import pytest
import torch
from released_runs import commands
from releases import RELEASES, resume, resume_grpo, unpack
from safetensors.torch import load_file
from support import ROOT, read_json, read_lines

from autocompact.cli import main
from autocompact.records.folder import journal_paths, read_episodes


@pytest.fixture(params=RELEASES)
def stored(request, tmp_path):
    return unpack(request.param, tmp_path)


def journals(run):
    return {path: path.read_bytes() for path in journal_paths(run)}


def sampled(run):
    return {
        episode.start.id: ([exchange.reply.ids for exchange in episode.exchanges], episode.reward)
        for episode in read_episodes(run)
    }


def figures(value, path=()):
    """Yield each figure with its path. Intervals are left out, as their method has changed."""
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        value = {item.get("usd", place): item for place, item in enumerate(value)}
    if not isinstance(value, dict):
        yield path, value
        return
    for key, item in value.items():
        if not str(key).endswith("interval"):
            yield from figures(item, (*path, key))


def test_every_run_opens_whole(stored):
    for name in commands(stored):
        assert main(["report", str(stored / name)]) == 0
        episodes = list(read_episodes(stored / name))
        assert len(episodes) == len(journal_paths(stored / name))
        assert bool(episodes) != name.startswith("sft")
        for episode in episodes[:1]:
            assert main(["show", str(stored / name), episode.start.id]) == 0


@pytest.mark.parametrize("name", ["evaluation", "collection", "sft", "grpo"])
def test_a_finished_run_keeps_its_episodes_weights_and_figures(stored, name):
    def contents():
        weights = {path: path.read_bytes() for path in run.rglob("*.safetensors")}
        return journals(run), weights

    run = stored / name
    before, old = contents(), dict(figures(read_json(run / "summary.json")))
    resume(stored, name)
    assert contents() == before
    new = dict(figures(read_json(run / "summary.json")))
    assert old and {path: new.get(path) for path in old} == old


@pytest.mark.parametrize("name", ["evaluation", "collection"])
def test_a_killed_run_ends_with_the_tokens_of_the_unbroken_one(stored, name):
    before = journals(stored / f"{name}_killed")
    run = resume(stored, f"{name}_killed")
    assert all(path.read_bytes().startswith(content) for path, content in before.items())
    assert len(before) < len(journals(run)) and sampled(run) == sampled(stored / name)


def test_inline_tasks_resume_under_a_newer_python(stored):
    arms = read_json(resume(stored, "inline_killed") / "summary.json")["arms"]
    assert [(arm["episodes"], arm["errors"]) for arm in arms.values()] == [(6, 0)] * 2


def test_killed_sft_ends_with_the_weights_of_the_unbroken_one(stored):
    kept = read_json(stored / "sft_killed/checkpoints/000004/progress.json")["metrics"]
    run = resume(stored, "sft_killed")
    assert read_lines(run / "metrics.jsonl")[:4] == kept
    resumed, unbroken = (load_file(r / "model/model.safetensors") for r in (run, stored / "sft"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=1e-4)


def test_killed_grpo_goes_on_from_its_checkpoint(stored):
    resume_grpo(stored, "grpo_killed")


def test_finished_grpo_can_be_made_longer(stored):
    updates = read_lines(resume(stored, "grpo", "grpo.steps=6") / "metrics.jsonl")
    assert len(updates) == 6 and updates[-1]["gap"] < 1e-4


def test_a_checkpoint_of_two_zero3_ranks_is_exported(stored):
    assert main(["export", str(stored / "grpo_ray_killed"), str(stored / "exported")]) == 0
    before = load_file(ROOT / "configs/models/practice_base/model.safetensors")
    after = load_file(stored / "exported/model.safetensors")
    assert all(0 < torch.dist(before[n], after[n]) < 0.1 for n in before if "proj" in n)
