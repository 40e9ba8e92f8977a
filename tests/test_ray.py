"""Real Ray, verl and DeepSpeed, in a network namespace with nothing but loopback."""

import subprocess
import sys

import torch
from safetensors.torch import load_file
from support import PRACTICE, ROOT, read_lines, sandboxes, shared, tiny_model

from autocompact.config import TasksConfig
from autocompact.recipe import load_recipe
from autocompact.tasks.load import load_tasks

CPU_CLUSTER = "cluster={device: cpu, learner_nodes: 1, learner_gpus: 2, sampler_gpus: 1}"


def on_a_ray_head(*command):
    wrappers = [ROOT / "tests/isolated.sh", ROOT / "tests/ray_head.sh"]
    done = subprocess.run(
        [*wrappers, *command], cwd=ROOT, capture_output=True, text=True, timeout=800
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
    return done.stdout


def submit(out, *overrides):
    small = [CPU_CLUSTER, "cluster.tensor_parallel=1", "cluster.episode_workers=2", f"out={out}"]
    on_a_ray_head("ray", "job", "submit", "recipes/grpo_swegym.yaml", *small, *overrides)
    return read_lines(out / "metrics.jsonl")


def test_ray_job_submit_trains(tmp_path):
    grpo = "grpo={steps: 4, batch_size: 4, group_size: 8, learning_rate: 3e-4, max_staleness: 0}"
    updates = submit(tmp_path, *PRACTICE, grpo)
    assert sorted(group for update in updates for group in update["groups"]) == [*range(16)]
    assert all(update["staleness"] == 0 and update["errors"] == 0 for update in updates)
    assert any(update["mixed_groups"] and update["grad_norm"] > 0 for update in updates)
    # The replica starts with random weights, so agreement shows that every sync arrived.
    assert all(update["gap"] < 1e-4 for update in updates)
    assert len([*tmp_path.glob("checkpoints/000004/deepspeed/*optim_states.pt")]) == 2
    before = load_file(ROOT / "configs/models/practice_base/model.safetensors")
    after = load_file(tmp_path / "model/model.safetensors")
    assert before.keys() == after.keys()
    assert all(0 < torch.dist(before[name], after[name], torch.inf) < 0.01 for name in before)


def test_a_mixture_of_experts_trains_asynchronously_on_real_tasks(tmp_path, practice):
    tasks = TasksConfig(str(shared("tasks/local.jsonl")), ids=["pallets__flask-5014"])
    sandboxes().prepare(*load_tasks(tasks))  # The namespace has no package index.
    tiny_model(moe=True, vocabulary=len(practice.tokenizer)).save_pretrained(tmp_path / "moe")
    practice.tokenizer.save_pretrained(tmp_path / "moe")
    updates = submit(
        tmp_path / "run",
        f"policy={{model: {tmp_path}/moe, temperature: 0.7}}",
        f"tasks={{source: {tasks.source}, ids: {tasks.ids}}}",
        "context.reply_tokens=40",
        "limits.steps=2",
        "grpo={steps: 3, batch_size: 1, group_size: 2, max_staleness: 1}",
    )
    assert [(update["errors"], update["staleness"] <= 1) for update in updates] == [(0, True)] * 3
    assert updates[0]["gap"] < 1e-4


def test_zero3_annotation_and_sft(tmp_path):
    pytest = sys.executable, "-m", "pytest", "-q", "--tb=short", f"--basetemp={tmp_path}/inner"
    assert "3 passed" in on_a_ray_head(*pytest, "tests/on_ray.py")


def test_the_published_recipe_passes_verl_s_rollout_config():
    from verl.utils.config import omega_conf_to_dataclass

    from autocompact.train.cluster.sampler import verl_config

    [job] = load_recipe(ROOT / "recipes/grpo_swegym.yaml")
    rollout = omega_conf_to_dataclass(verl_config(job.config).actor_rollout_ref.rollout)
    assert (rollout.name, rollout.checkpoint_engine.backend) == ("vllm", "nccl")
    assert (rollout.max_model_len, rollout.logprobs_mode) == (32768, "processed_logprobs")
