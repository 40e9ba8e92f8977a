"""What happens before a cluster run: the plan, the doctor, the upload and the launch files."""

import shlex
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import version
from inspect import signature
from pathlib import Path

import pytest
import torch
import yaml
from support import PRACTICE, ROOT, shared, task_row, write_rows
from transformers import AutoConfig, AutoModelForCausalLM

from autocompact.cli import main
from autocompact.cluster.sizing import read_shape
from autocompact.config import LearnerConfig
from autocompact.errors import UserError
from autocompact.jobs.recipe import load_recipe
from autocompact.jobs.submit import stage
from autocompact.models.local import LocalSampler
from autocompact.trainer.lora import add_adapters

PRESETS = sorted(path.stem for path in (ROOT / "configs/hardware").iterdir())


@pytest.mark.parametrize("name", [pytest.param("qwen", marks=pytest.mark.system), "practice"])
def test_the_plan_counts_weights_as_transformers_does(name):
    folder = shared("qwen3-coder") if name == "qwen" else ROOT / "configs/models/practice_base"
    shape = read_shape(str(folder))
    assert name != "qwen" or shape == read_shape("Qwen/Qwen3-Coder-30B-A3B-Instruct")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
        assert shape.parameters == pytest.approx(model.num_parameters(), rel=2e-3)
        add_adapters(model, LearnerConfig(lora_rank=8), 0)
    assert shape.trained(8) == model.num_parameters(only_trainable=True)


@pytest.mark.parametrize("preset", PRESETS)
def test_each_hardware_preset_fits_both_published_recipes(preset, tmp_path, capsys):
    (data := tmp_path / "examples.jsonl").touch()
    for recipe in (["sft_cold_start", f"sft.data={data}"], ["grpo_swegym"]):
        assert main(["run", *recipe, "--dry-run", f"hardware={preset}"]) == 0
        printed = capsys.readouterr().out
    cluster = yaml.safe_load(printed)["cluster"]
    assert f"# Learner: {cluster['learner_nodes']} x {cluster['learner_gpus']} GPUs" in printed
    assert all(f"# {topic}: " in printed for topic in ("Sampler", "Sandboxes", "Images"))
    gpus = sum(cluster[f"{r}_nodes"] * cluster[f"{r}_gpus"] for r in ("learner", "sampler"))
    assert gpus == 8 * {"one": 1, "three": 3, "eight": 8}[preset.partition("_")[0]]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("cluster.learner_nodes=1", "learner.offload_optimizer or learner.lora_rank"),
        ("hardware=one_node_offload cluster.host_memory_gb=512", "569 GiB of host memory"),
        (
            "hardware=one_node_lora cluster.tensor_parallel=1 context.window=80000",
            "raise cluster.t",
        ),
        ("cluster.tensor_parallel=3", "must divide cluster.sampler_gpus"),
        ("cluster.tensor_parallel=3 cluster.sampler_gpus=6", "32 attention heads"),
        ("hardware=absent", "one_node_lora"),
    ],
)
def test_a_plan_that_cannot_fit_is_refused(words, cause, capsys):
    assert main(["run", "grpo_swegym", "--dry-run", *words.split()]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.system
def test_the_gpu_settings_pass_verl_s_config_classes(practice, tmp_path):
    from verl.checkpoint_engine import CheckpointEngineRegistry
    from verl.utils.config import omega_conf_to_dataclass

    from autocompact.cluster.sampler import verl_config

    practice.tokenizer.save_pretrained(tmp_path)
    shutil.copy(shared("qwen3-coder/config.json"), tmp_path)
    [job] = load_recipe(ROOT / "recipes/grpo_swegym.yaml", [f"policy.model={tmp_path}"])
    ours = verl_config(job.config).actor_rollout_ref
    assert omega_conf_to_dataclass(ours.model).hf_config.num_experts == 128
    rollout = omega_conf_to_dataclass(ours.rollout)
    assert (rollout.dtype, rollout.max_model_len) == ("bfloat16", 32768)
    assert not rollout.enforce_eager and not rollout.engine_kwargs["vllm"]
    assert (rollout.tensor_model_parallel_size, rollout.n_gpus_per_node) == (2, 8)
    transport = omega_conf_to_dataclass(ours.rollout.checkpoint_engine)
    nccl = signature(CheckpointEngineRegistry.get(transport.backend))
    given = nccl.bind(is_master=True, bucket_size=1, **transport.engine_kwargs["nccl"])
    given.apply_defaults()
    assert (given.arguments["rebuild_group"], given.arguments["group_name"]) == (True, "default")


def test_the_doctor_passes_a_sound_machine_and_names_each_fault(tmp_path, capsys, monkeypatch):
    words = ["doctor", "grpo_swegym", *PRACTICE, "runtime=local", "policy.backend=local"]
    words += [f"out={tmp_path}/run"]
    assert main(words) == 0
    assert [line[:2] for line in capsys.readouterr().out.splitlines()] == ["ok"] * 5
    unsound = write_rows(tmp_path / "tasks.jsonl", task_row(patch=""))
    assert main([*words, f"tasks.source={unsound}"]) == 2
    assert "gold patch on" in capsys.readouterr().err

    async def load_nothing(self, weights, version):
        torch.nn.init.normal_(self.model.lm_head.weight)

    monkeypatch.setattr(LocalSampler, "load", load_nothing)
    assert main(words) == 2
    assert "above grpo.max_gap" in capsys.readouterr().out
    assert not list((tmp_path / "run").iterdir())


@pytest.fixture
def project(tmp_path):
    sizes = {"judge.py": 20_000, ".git/objects/pack": 150 << 20, "checkpoints/a": 1 << 30}
    sizes |= {".env": 10, "sub/.env.local": 10, "runs/a/summary.json": 10}
    for name, size in sizes.items():
        (path := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.truncate(size)
    return tmp_path / "project"


def test_an_upload_holds_the_source_alone(project, tmp_path):
    (project / "mine").mkdir()
    for name in ("manifest.json", ".lock"):
        (project / "mine" / name).touch()
    (tmp_path / "secret").touch()
    (project / "link").symlink_to(tmp_path / "secret")
    stage(project, tmp_path / "upload")
    assert [path.name for path in (tmp_path / "upload").rglob("*")] == ["judge.py"]


def test_an_oversized_upload_is_refused_by_its_largest_folder(project, tmp_path):
    (project / "checkpoints").rename(project / "weights")
    with pytest.raises(UserError, match=r"largest part is weights \(1024 MiB\)"):
        stage(project, tmp_path / "upload")
    assert not (tmp_path / "upload").exists()
    (project / ".rayignore").write_bytes(b"\xef\xbb\xbfweights/\r\n")
    stage(project, tmp_path / "upload")


@pytest.mark.system
def test_ray_s_own_packer_leaves_out_the_same(project, tmp_path):
    from ray._private.runtime_env.packaging import create_package

    shutil.copy(ROOT / ".rayignore", project)
    create_package(str(project), tmp_path / "upload.zip", include_gitignore=True)
    assert sorted(zipfile.ZipFile(tmp_path / "upload.zip").namelist()) == [".rayignore", "judge.py"]


@pytest.mark.system
def test_the_dockerfile_passes_hadolint():
    subprocess.run(
        [Path(sys.executable).with_name("hadolint"), ROOT / "launch/Dockerfile"], check=True
    )


@pytest.mark.system
def test_the_kuberay_job_has_valid_pods_and_the_gpus_that_its_recipe_needs():
    import kubernetes_validate

    job = yaml.safe_load((ROOT / "launch/kuberay.yaml").read_text())["spec"]
    cluster, gpus = job["rayClusterSpec"], 0
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, **group["template"]}
        kubernetes_validate.validate(pod, "1.33", strict=True)
        limits = pod["spec"]["containers"][0]["resources"]["limits"]
        gpus += group.get("replicas", 1) * int(limits.get("nvidia.com/gpu", 0))
    _, _, recipe, *words = shlex.split(job["entrypoint"])
    needed = load_recipe(ROOT / f"recipes/{recipe}.yaml", words)[0].config.cluster
    assert gpus == 8 * (needed.learner_nodes + needed.sampler_nodes)


@pytest.mark.system
def test_the_gpu_extra_resolves_to_the_pinned_set(tmp_path):
    pinned = ROOT / "launch/requirements-gpu.txt"
    shutil.copy(pinned, tmp_path / "again.txt")
    subprocess.run([ROOT / "launch/lock.sh", tmp_path / "again.txt"], check=True)
    assert (tmp_path / "again.txt").read_text() == pinned.read_text()
    assert f"vllm=={version('vllm')}" in pinned.read_text().split()
