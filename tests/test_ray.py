"""Real Ray, verl and DeepSpeed, in a network namespace with nothing but loopback."""

import subprocess
import sys

import pytest
from support import ROOT, read_lines, sandboxes, shared, tiny_model

from autocompact.config import TasksConfig
from autocompact.tasks.load import load_tasks

CPU_CLUSTER = "cluster={device: cpu, learner_nodes: 1, learner_gpus: 2, sampler_gpus: 1}"


def on_a_ray_head(*command):
    wrappers = [ROOT / "tests/isolated.sh", ROOT / "tests/ray_head.sh"]
    done = subprocess.run(
        [*wrappers, *command], cwd=ROOT, capture_output=True, text=True, timeout=5900
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-8000:]
    return done.stdout


def submit(out, *overrides):
    small = [CPU_CLUSTER, "cluster.tensor_parallel=1", "cluster.episode_workers=2", f"out={out}"]
    on_a_ray_head("ray", "job", "submit", "recipes/grpo_swegym.yaml", *small, *overrides)
    return read_lines(out / "metrics.jsonl")


@pytest.mark.slow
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


def inner_tests(tmp_path, *arguments):
    command = sys.executable, "-m", "pytest", "-qs", "--tb=short", f"--basetemp={tmp_path}/inner"
    print(on_a_ray_head(*command, *arguments))


@pytest.mark.timeout(1800)
def test_zero3_and_one_kill_of_each_kind(tmp_path):
    inner_tests(tmp_path, "tests/on_ray.py", "tests/on_cluster.py")


@pytest.mark.slow
@pytest.mark.timeout(6000)
@pytest.mark.parametrize(
    "name",
    [
        "kill",
        "replicas",
        "images",
        "doctor",
        "quickstart",
        "annotation",
        "offload",
        "budgets",
        "compile",
        "forks",
    ],
)
def test_on_a_cluster(tmp_path, name):
    inner_tests(tmp_path, "-m", "slow", "-k", name, "tests/on_ray.py", "tests/on_cluster.py")
