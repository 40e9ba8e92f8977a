"""Run by test_ray.py on a Ray head: two ZeRO-3 ranks against the exact gradient and one process."""

import copy
import sys
from pathlib import Path

import pytest
import torch
from exact import exact_gradient, random_batch
from support import make_config, tiny_model
from transformers import AutoModelForCausalLM

from autocompact.runner.cluster import join_cluster
from autocompact.train.learner import LocalLearner

out, model = Path(sys.argv[1]), tiny_model(moe=True)
model.save_pretrained(out / "start")
config = make_config(
    out,
    job="sft",
    policy={"model": str(out / "start")},
    learner={"micro_batch_tokens": 1},  # Five rows: three passes on each rank, one of them padding.
    cluster={"device": "cpu", "learner_gpus": 2},
)
join_cluster(config)

from autocompact.train.cluster.learner import RayLearner  # noqa: E402

loss, gradient, _ = exact_gradient(copy.deepcopy(model), random_batch(0))
ranks, local = RayLearner(config), LocalLearner(model, config.learner)
results = [ranks.update(random_batch(0))]
assert results[0]["loss"] == pytest.approx(loss, rel=1e-4)
assert results[0]["grad_norm"] == pytest.approx(gradient.norm().item(), rel=1e-4)
ranks.save(out / "checkpoint")
results += [ranks.update(random_batch(seed)) for seed in (1, 2)]
for seed, result in enumerate(results):
    assert result == pytest.approx(local.update(random_batch(seed)), rel=1e-3)
ranks.restore(out / "checkpoint")
assert [ranks.update(random_batch(seed)) for seed in (1, 2)] == results[1:]
ranks.export(out / "trained")
trained = AutoModelForCausalLM.from_pretrained(out / "trained")
torch.testing.assert_close(trained.state_dict(), model.state_dict(), rtol=0, atol=2e-4)
print("two ranks match one process")
