"""What can be checked without loading a model or reaching a server."""

from collections.abc import Collection, Sequence
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from autocompact.config import Config, ContextConfig, PolicyConfig
from autocompact.errors import UserError
from autocompact.files import find, find_model
from autocompact.prompts import load_prompts
from autocompact.recipe import Job
from autocompact.tasks.sources import find_source

_EXTRAS = {"train": ["torch"], "ray": ["torch", "ray", "verl", "deepspeed"], "gpu": ["vllm"]}


def check_recipe(jobs: Sequence[Job]) -> None:
    coming: set[Path] = set()  # What earlier stages will have written.
    for job in jobs:
        for config in job.arms.values():
            _check_job(config, coming)
        coming |= {Path(job.config.out), Path(job.config.out, "model")}


def check_installed(jobs: Sequence[Job]) -> None:
    for config in (config for job in jobs for config in job.arms.values()):
        extras = []
        if config.runtime == "ray":
            on_gpu = config.job == "grpo" and config.cluster.device == "cuda"
            extras = ["ray", "gpu"] if on_gpu else ["ray"]
        elif config.job in ("sft", "grpo", "pretrain") or config.policy.backend == "local":
            extras = ["train"]
        for module in (module for extra in extras for module in _EXTRAS[extra]):
            if not find_spec(module):
                raise UserError(
                    f"this job needs {module}: install autocompact with its `{extras[-1]}` extra "
                    f'(in a clone: pip install ".[{extras[-1]}]")'
                )


def _check_job(config: Config, coming: Collection[Path]) -> None:
    load_prompts(config.prompts)
    if config.runtime == "ray" and config.job not in ("sft", "grpo"):
        raise UserError(f"runtime=ray serves sft and grpo: a {config.job} job needs runtime=local")
    if config.job == "pretrain":
        return
    _check_policy(config.policy, config.job in ("sft", "grpo"), coming)
    if config.job == "sft":
        data = Path(_required(config.sft.data, "sft.data"))
        if data not in coming and not (data / "manifest.json").is_file():
            raise UserError(f"sft.data: {data} is not the run folder of a collection")
        return
    _check_context(config.context)
    find_source(_required(config.tasks.source, "tasks.source"))
    if config.job == "collect":
        _required(config.judge.rules, "judge.rules")
        if config.context.strategy != "learned":
            raise UserError("a collection teaches compact(), so it needs context.strategy=learned")
    if config.job == "grpo":
        _check_grpo(config)


def _check_policy(policy: PolicyConfig, trained: bool, coming: Collection[Path]) -> None:
    _required(policy.model, "policy.model")
    if policy.template:
        find(policy.template, "configs/templates", ".jinja")
    loaded = [policy.model] if trained or policy.backend == "local" else []
    if trained or policy.backend != "chat":
        loaded.append(policy.tokenizer or policy.model)
    for name in loaded:
        if Path(name) not in coming:
            find_model(name)
    if policy.url:
        try:
            url = urlsplit(policy.url)
            valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise UserError("policy.url must look like http://HOST:PORT/v1")
        if url.username or url.password or url.query:
            raise UserError("policy.url is stored, so it may hold no key: use policy.api_key_env")
        if trained or policy.backend == "local":
            raise UserError("policy.url is set, but only policy.backend=chat or vllm would use it")
    elif policy.backend != "local" and not trained:
        raise UserError(f"policy.backend={policy.backend} needs policy.url")


def _check_context(context: ContextConfig) -> None:
    if context.force_at and context.force_at > context.window:
        raise UserError(f"context.force_at is above context.window={context.window}")
    if context.force_at and context.strategy == "none":
        raise UserError("context.strategy=none never compacts: use threshold with context.force_at")
    for key in ("summary_tokens", "reply_tokens"):
        if (getattr(context, key) or 8) >= context.window:
            raise UserError(f"context.window={context.window} leaves no room for context.{key}")


def _check_grpo(config: Config) -> None:
    policy, cluster = config.policy, config.cluster
    if policy.backend == "chat":
        raise UserError("GRPO trains on sampled token ids, and policy.backend=chat gives none")
    if config.runtime == "local" and policy.backend != "local":
        raise UserError("GRPO with runtime=local samples in process: set policy.backend=local")
    if policy.temperature == 0 or policy.top_p not in (None, 1):
        raise UserError("GRPO needs policy.temperature above 0 and policy.top_p=1")
    if (
        config.runtime == "ray"
        and cluster.sampler_gpus * cluster.sampler_nodes % cluster.tensor_parallel
    ):
        raise UserError("cluster.tensor_parallel must divide the number of sampler GPUs")


def _required(value: str | None, key: str) -> str:
    if not value:
        raise UserError(f"{key} is not set")
    return value
