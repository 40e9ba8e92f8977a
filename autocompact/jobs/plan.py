"""Describes what each job will need from its machines, and refuses one that cannot fit."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from autocompact.annotation.model_judge import estimate
from autocompact.cluster import sizing
from autocompact.cluster.sizing import GIB, Shape
from autocompact.config import Config
from autocompact.environments.registry import image_gb
from autocompact.errors import UserError
from autocompact.jobs.checks import is_elsewhere
from autocompact.jobs.recipe import Job
from autocompact.tasks.load import count_tasks


def dry_run(jobs: Sequence[Job]) -> str:
    """Return every job's settings as YAML, followed by the plan as comments."""
    notes = plan_recipe(jobs)
    for config in (job.config for job in jobs):
        if config.job == "collect" and config.judge.kind == "model":
            notes += estimate(config, config.repeats)
    settings = ({"job": job.config.job} | msgspec.to_builtins(job.config) for job in jobs)
    documents = "---\n".join(msgspec.yaml.encode(each).decode() for each in settings)
    return documents + "".join(f"# {' '.join(note.split())}\n" for note in notes)


def plan_recipe(jobs: Sequence[Job]) -> list[str]:
    """Return the plan of every job as sentences, or raise UserError if one cannot fit."""
    lines, origins = [], dict[Path, str]()  # A model yet to be trained has its origin's shape.
    for config in (config for job in jobs for config in job.arms.values()):
        model = origins.get(Path(config.policy.model), config.policy.model)
        origins[Path(config.out, "model")] = model
        lines += _plan(config, model)
    return lines


def _plan(config: Config, model: str) -> list[str]:
    policy, on_ray, lines = config.policy, config.runtime == "ray", []
    trains = on_ray and config.job in ("sft", "grpo")
    samples = config.job != "sft" and policy.in_job and (trains or policy.backend == "vllm")
    if not (trains or samples):
        return _sandboxes(config, None) if on_ray else []
    if policy.base and model == policy.model and is_elsewhere(config):
        lines.append(f"{model} is not on this machine, so it is sized as {policy.base}.")
        model = policy.base
    try:
        shape = sizing.read_shape(model)
    except UserError as error:
        return [f"There is no plan for {model}: {error}"]
    lines.append(f"Model: {shape.parameters / 1e9:.3g} billion weights. Memory is an estimate.")
    lines += _learner(config, shape) if trains else []
    if samples:
        replicas, kv_tokens = _replicas(config, shape)
        lines += [replicas, *_sandboxes(config, kv_tokens if config.job == "grpo" else None)]
    return lines


def _learner(config: Config, shape: Shape) -> list[str]:
    """Describe the learner's memory and checkpoints, or refuse a learner that cannot fit."""
    cluster, sft = config.cluster, config.job == "sft"
    tokens = (sft and config.sft.max_tokens) or config.context.window
    memory = sizing.learner_memory(config.learner, cluster, shape, tokens, bool(config.grpo.kl))
    if memory.gpu > cluster.gpu_memory_gb * GIB:
        raise UserError(
            f"a learner needs about {memory.gpu / GIB:.0f} GiB on each GPU, and "
            f"cluster.gpu_memory_gb is {cluster.gpu_memory_gb:g}: add learner GPUs, set "
            "learner.offload_optimizer or learner.lora_rank, or lower "
            + ("sft.max_tokens" if sft else "context.window")
        )
    if cluster.host_memory_gb and memory.host > cluster.host_memory_gb * GIB:
        raise UserError(
            f"a learner node needs about {memory.host / GIB:.0f} GiB of host memory, and "
            f"cluster.host_memory_gb is {cluster.host_memory_gb:g}"
        )
    kept = config.learner.keep_checkpoints
    return [
        f"Learner: {cluster.learner_nodes} x {cluster.learner_gpus} GPUs. Each needs "
        f"{memory.gpu / GIB:.0f} of {cluster.gpu_memory_gb:g} GiB: {memory.state / GIB:.0f} for "
        f"its shard, and {memory.activations / GIB:.0f} for a sample of {tokens} tokens. Each node "
        f"needs {memory.host / GIB:.0f} GiB of host memory.",
        f"Checkpoints: {(kept + 1) * memory.checkpoint / GIB:.1f} GiB in `out`, for {kept} kept "
        "and one being written.",
    ]


def _replicas(config: Config, shape: Shape) -> tuple[str, int]:
    """Return a description of the replicas, and the tokens that all their KV caches hold."""
    cluster, each = config.cluster, config.cluster.tensor_parallel
    count = cluster.sampler_nodes * cluster.sampler_gpus // each if config.runtime == "ray" else 1
    if shape.num_attention_heads % each:
        heads = shape.num_attention_heads
        raise UserError(f"cluster.tensor_parallel must divide the model's {heads} attention heads")
    tokens = sizing.replica_kv_tokens(config, shape)
    if tokens < config.context.window:
        raise UserError(
            f"a replica on {each} GPUs of cluster.gpu_memory_gb={cluster.gpu_memory_gb:g} has room "
            f"for {tokens} tokens, less than context.window: raise cluster.tensor_parallel"
        )
    text = (
        f"Sampler: {count} vLLM replicas of {each} GPUs. Each GPU holds "
        f"{2 * shape.parameters / each / GIB:.0f} GiB of weights. A KV cache holds "
        f"{tokens:,} tokens."
    )
    return text, count * tokens


def _sandboxes(config: Config, kv_tokens: int | None) -> list[str]:
    """Describe how many sandboxes run at once, what limits that, and what they need."""
    (tasks, images), sandbox, grpo = count_tasks(config.tasks), config.sandbox, config.grpo
    workers = config.cluster.episode_workers if config.runtime == "ray" else 1
    bounds = {"concurrency": workers * config.concurrency, "the tasks": tasks * config.repeats}
    if kv_tokens:
        del bounds["the tasks"]
        bounds["the KV cache"] = sizing.episodes_in_cache(config, kv_tokens)
        bounds["staleness"] = (grpo.max_staleness + 1) * grpo.batch_size * grpo.group_size
    cause, most = min(bounds.items(), key=lambda bound: bound[1])
    if ":" in sandbox.backend:
        return [f"Sandboxes: {most} at once, bound by {cause}."]
    each = image_gb(config.images, unpacked=sandbox.backend not in ("auto", "docker"))
    return [
        f"Sandboxes: {most} at once, bound by {cause}. At their limits that is "
        f"{most * sandbox.cpus} CPUs and {most * sandbox.memory_gb:g} GiB, over all sandbox nodes.",
        f"Images: about {images * each:,.0f} GiB for {images} images, spread over those nodes.",
    ]
