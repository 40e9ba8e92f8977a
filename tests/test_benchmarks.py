"""The benchmarks run, and their two sides do the same work. Nothing here is timed."""

import subprocess
import sys
from importlib import import_module

import pytest
import torch
from support import ROOT

groups, recorded, update, simulated = (
    import_module(f"benchmarks.{name}") for name in ("groups", "recorded", "update", "async")
)
TINY = update.MOE | {"hidden_size": 32, "head_dim": 8, "vocab_size": 64, "num_experts": 4}
TINY |= {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_attention_heads": 8}
SMALL = groups.Workload(episodes=2, shrink=200)


@pytest.mark.system
def test_the_recorded_lengths_are_those_of_the_runs():
    assert recorded.recorded() == recorded.measured()


@pytest.mark.parametrize("longest", [10**6, 1])
def test_the_peer_and_our_update_give_one_gradient(monkeypatch, longest):
    monkeypatch.setattr(update, "PASS_TOKENS", longest)
    batch, found = groups.make_batch(SMALL, 64), []
    for side in (update.ours, update.stock):
        side(model := update._model(TINY, 2, torch.device("cpu")).float())(batch)
        found.append(update._gradient(model))
    assert update._error(*found) < 1e-5


@pytest.mark.slow
def test_the_gpu_cases_run_at_a_small_size_on_a_cpu():
    lines = [*update.check_gradient(TINY, SMALL, torch.device("cpu"))]
    lines += update.extrapolate("16k", TINY, SMALL, torch.device("cpu"))
    assert [line["case"] for line in lines][3:] == ["16k_defaults", "16k", "16k_tuned_peer"]
    assert all(0 < line["ours"] < 0.2 for line in lines[:3])


@pytest.mark.system
def test_the_update_and_its_benchmark_need_only_torch_and_transformers():
    absent = "msgspec omegaconf docker openai ray verl deepspeed peft".split()
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import benchmarks.update"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_in_simulated_time_lock_step_waits_and_the_loop_does_not():
    (slow, waiting, _), (fast, idle, stalest) = (simulated.simulate(n, steps=6) for n in (0, 4))
    assert slow == pytest.approx(6 * (108 + 45))  # The longest run, and the mean.
    assert fast < slow / 2 and idle < waiting / 2 and 0 < stalest <= 4
