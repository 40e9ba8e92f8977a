"""Real Ray, verl, vLLM and DeepSpeed, in a network namespace with nothing but loopback."""

import subprocess
import sys
from importlib.metadata import version

import pytest
from support import ROOT, read_json, read_lines

ISOLATED = [ROOT / "tests/isolated.sh"]
# These two Ray nodes have no Docker.
ON_RAY = [*ISOLATED, "env", "DOCKER_HOST=unix:///nonexistent", ROOT / "tests/ray_head.sh"]


def inner_tests(wrappers, tmp_path, *arguments):
    command = sys.executable, "-m", "pytest", "-qs", "--tb=short", f"--basetemp={tmp_path}/inner"
    subprocess.run([*wrappers, *command, *arguments], cwd=ROOT, check=True)


@pytest.mark.timeout(2400)
def test_zero3_and_the_main_job(tmp_path):
    inner_tests(ON_RAY, tmp_path, "tests/cluster/on_ray.py", "tests/cluster/on_cluster.py")


@pytest.mark.parametrize("suite", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_the_server_that_a_job_starts(tmp_path, suite):
    inner_tests(ISOLATED, tmp_path, "-m", suite, "tests/cluster/on_vllm.py")


@pytest.mark.slow
@pytest.mark.timeout(7500)
@pytest.mark.parametrize(
    "name",
    [
        "24_kills",
        "dead_engine",
        "sigterm",
        "released",
        "replicas",
        "images",
        "doctor",
        "quickstart",
        "annotation",
        "served",
        "offload",
        "budgets",
        "compile",
        "forks",
        "own_parts",
    ],
)
def test_on_a_cluster(tmp_path, name):
    files = "tests/cluster/on_ray.py", "tests/cluster/on_cluster.py"
    inner_tests(ON_RAY, tmp_path, "-m", "slow", "-k", name, *files)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_rehearsal_needs_no_arguments(tmp_path):
    subprocess.run([ROOT / "launch/rehearse.sh"], cwd=tmp_path, check=True)
    updates = read_lines(tmp_path / "runs/rehearsal/metrics.jsonl")
    assert [(update["errors"], update["gap"] < 1e-4) for update in updates] == [(0, True)] * 6
    assert any(update["mixed_groups"] and update["grad_norm"] > 0 for update in updates)
    manifest = read_json(tmp_path / "runs/rehearsal/manifest.json")
    assert manifest["versions"]["vllm"] == version("vllm")
