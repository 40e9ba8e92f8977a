"""Checks of a recipe that need neither a loaded model nor a server."""

import shutil
from collections.abc import Collection, Sequence
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from autocompact.agent.scaffold import Scaffold
from autocompact.analysis.task_list import check_other_run
from autocompact.compaction import find_strategy
from autocompact.config import Config, ContextConfig, HelperConfig, JudgeConfig, PolicyConfig
from autocompact.config.prompts import load_prompts, load_protocol
from autocompact.environments.backends import load_backend
from autocompact.errors import UserError
from autocompact.grading.grader import load_grader
from autocompact.jobs.recipe import Job
from autocompact.models.request import check_request, check_sampler_request
from autocompact.records.examples import find_examples
from autocompact.rl.rewards import load_shaping
from autocompact.rl.samples import load_loss
from autocompact.tasks.sources import find_source
from autocompact.utils.files import find, find_model

_NESTED_EXTRAS = ["train", "ray", "gpu"]  # Each extra includes those before it.


def check_recipe(jobs: Sequence[Job], dry_run: bool = False) -> None:
    """Raise UserError for the first setting of any job that cannot work."""
    coming: set[Path] = set()  # The paths that earlier stages will have written.
    for job in jobs:
        for config in job.configs:
            absent = {Path(config.policy.model)} if dry_run and is_elsewhere(config) else set()
            _check_job(config, coming | absent)
        coming |= {Path(job.config.out, name) for name in ("", "model", "ut.yaml", "utco.yaml")}


def is_elsewhere(config: Config) -> bool:
    """Return whether the model's folder is missing here, and `policy.base` can stand in for it.

    That is so when the model is on the cluster, and another machine plans the run.
    """
    model = Path(config.policy.model)
    return bool(config.policy.base) and model.is_absolute() and not model.exists()


def check_installed(jobs: Sequence[Job]) -> None:
    """Raise UserError if a job needs a library or a program that is not installed."""
    configs = [config for job in jobs for config in job.configs]
    require({module: extra for config in configs for module, extra in _needs(config).items()})
    for config in configs:
        if _serves(config) and config.runtime == "local" and not shutil.which("vllm"):
            raise UserError(
                "with no policy.url the job starts vLLM, and `vllm` is not on PATH: give "
                f"policy.url, or {_how_to_install('gpu')}"
            )


def require(needs: dict[str, str]) -> None:
    """Raise UserError if a module is missing. `needs` maps each to the extra that installs it."""
    if missing := [module for module in needs if not find_spec(module)]:
        extras = {needs[module] for module in missing}
        nested = [name for name in _NESTED_EXTRAS if name in extras]
        extra = ",".join(sorted(extras - {*nested[:-1]}))
        raise UserError(f"this job needs {missing[0]}: {_how_to_install(extra)}")


def _how_to_install(extra: str) -> str:
    # pip refuses verl, which declares older Pythons only.
    pip = "uv pip" if {"ray", "gpu"} & {*extra.split(",")} else "pip"
    return f'install autocompact with its `{extra}` extra (in a clone: {pip} install ".[{extra}]")'


def _needs(config: Config) -> dict[str, str]:
    """Return the modules that the job imports, each with the extra that installs it."""
    trains, on_ray, needs = config.job in ("sft", "grpo", "pretrain"), config.runtime == "ray", {}
    if trains or "local" in (
        policy.backend for policy in (config.policy, *_helpers(config).values())
    ):
        needs["torch"] = "train"
    if trains and config.learner.lora_rank:
        needs["peft"] = "train"
    if config.job != "collect" and config.wandb.project:
        needs["wandb"] = "train"
    if on_ray:
        needs |= dict.fromkeys(["ray", "verl", "deepspeed"] if trains else ["ray"], "ray")
    if on_ray and (config.job == "grpo" or _serves(config)):
        needs["vllm"] = "ray"
    if on_ray and config.job == "grpo" and config.cluster.device == "cuda":
        needs["cupy"] = "gpu"
    return needs | find_strategy(config.context.strategy).needs


def _helpers(config: Config) -> dict[str, HelperConfig]:
    """Return the helpers (compressor, optimizer) that are used and have their own model."""
    used = {"compressor": config.compressor} if config.context.may_compress else {}
    used |= {"optimizer": config.optimizer} if config.job == "optimize" else {}
    return {name: helper for name, helper in used.items() if helper.model or helper.url}


def _serves(config: Config) -> bool:
    """Return whether the job starts vLLM itself, to serve fixed weights."""
    policy = config.policy
    return (
        config.job not in ("sft", "grpo", "pretrain") and policy.backend == "vllm" and policy.in_job
    )


def _check_job(config: Config, coming: Collection[Path]) -> None:
    load_prompts(config)
    if config.job == "pretrain":
        if config.runtime == "ray":
            raise UserError("a pretrain job needs runtime=local")
        return
    if config.learner.offload_optimizer and config.runtime == "local":
        raise UserError("learner.offload_optimizer needs runtime=ray")
    if config.job == "grpo":
        _check_grpo(config)
    _check_policy(config.policy, config.job in ("sft", "grpo"), coming)
    if config.job == "sft":
        if Path(_required(config.sft.data, "sft.data")) not in coming:
            find_examples(config.sft.data)
        return
    if config.policy.backend == "vllm" or (config.job, config.runtime) == ("grpo", "ray"):
        _check_vllm_temperature(config.policy.sampling_temperature)
    _check_context(config.context)
    _check_strategy(config, coming)
    _check_plugins(config)
    if config.limits.usd and not config.prices.are_set:
        raise UserError("limits.usd needs prices: set prices.preset, or prices.input and output")
    if config.job == "evaluate" and config.evaluation.difficulty_from:
        check_other_run(Path(config.evaluation.difficulty_from), [Path(config.out)])
    find_source(_required(config.tasks.source, "tasks.source"))
    if config.job == "collect":
        load_protocol(config)
        _check_judge(config.judge)
        if config.context.strategy != "learned":
            raise UserError("a collection teaches compact(), so it needs context.strategy=learned")
    cluster = config.cluster
    uneven = cluster.sampler_gpus % cluster.tensor_parallel
    if config.runtime == "ray" and config.policy.in_job and uneven:
        raise UserError("cluster.tensor_parallel must divide cluster.sampler_gpus")


def _check_plugins(config: Config) -> None:
    """Load the users' own parts, so that a fault in one shows before the first stage starts."""
    Scaffold(config)
    load_grader(config)
    load_shaping(config.grpo, config)
    load_loss(config.grpo)
    if ":" in config.sandbox.backend:
        load_backend(config.sandbox.backend, config.images)
    if config.grader and config.evaluation.official:
        raise UserError("evaluation.official grades by the tasks' tests, so it takes no `grader`")


def _check_strategy(config: Config, coming: Collection[Path]) -> None:
    context = config.context
    strategy = find_strategy(context.strategy)(context)
    if Path(context.guideline) not in coming:
        strategy.inputs()
    if config.job == "optimize":
        from autocompact.jobs.optimizer import load_instructions

        load_instructions(config)
        if context.strategy != "guideline":
            raise UserError("an optimization needs context.strategy=guideline")
    elif config.job != "evaluate" and context.strategy in ("rubric", "guideline", "held"):
        raise UserError(f"context.strategy={context.strategy} is for evaluation only")
    if context.tail_guard and not config.prices.cached_rate:
        raise UserError("context.tail_guard needs prices, with a cached price above 0")
    for name, helper in (("compressor", config.compressor), ("optimizer", config.optimizer)):
        if helper.request and not helper.model:
            raise UserError(f"{name}.request needs {name}.model, or the policy does that work")
    for name, helper in _helpers(config).items():
        _check_policy(helper, False, coming, name)
        if helper.backend == "vllm" and not helper.url:
            raise UserError(f"the job serves only the policy: give {name}.url")
        if helper.reply_limit * 2 > helper.window:
            raise UserError(f"{name}.reply_tokens may take at most half of {name}.window")


def _check_policy(
    policy: PolicyConfig, trained: bool, coming: Collection[Path], key: str = "policy"
) -> None:
    _required(policy.model, f"{key}.model")
    check_request(policy.request, key)
    if policy.backend != "chat" and not trained:
        check_sampler_request(policy, key, trains=False)
    if policy.api != "chat" and policy.backend != "chat":
        raise UserError(f"{key}.api={policy.api} needs {key}.backend=chat")
    if policy.template:
        find(policy.template, "configs/templates", ".jinja")
    loaded = [policy.model] if trained or policy.backend == "local" else []
    if trained or policy.backend != "chat":
        loaded.append(policy.tokenizer or policy.model)
    for name in loaded:
        if Path(name) not in coming:
            find_model(name)
    folder = Path(policy.model).expanduser()
    if policy.in_job and ((folder / ".lock").exists() or (folder / "progress.json").exists()):
        raise UserError(
            f"{folder} is no model folder: give a training run's `model`, or make one with "
            f"`autocompact export {folder} FOLDER`"
        )
    if policy.url:
        _check_url(policy.url, key)
        if trained or policy.backend == "local":
            raise UserError(f"{key}.url is set, but only {key}.backend=chat or vllm would use it")
    elif policy.backend == "chat" and not trained:
        raise UserError(f"{key}.backend=chat needs {key}.url")


def _check_vllm_temperature(temperature: float) -> None:
    # vLLM refuses every request above 2, and samples at 0.01 when it is asked for less.
    if temperature and not 0.01 <= temperature <= 2:
        raise UserError("vLLM needs policy.temperature between 0.01 and 2, or 0")


def _check_url(address: str, section: str) -> None:
    try:
        url = urlsplit(address)
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UserError(f"{section}.url must look like http://HOST:PORT/v1")
    if url.username or url.password or url.query:
        raise UserError(
            f"{section}.url is stored, so it may hold no key: use {section}.api_key_env"
        )


def _check_judge(judge: JudgeConfig) -> None:
    check_request(judge.request, "judge")
    if judge.kind != "model":
        return
    if not judge.model:
        raise UserError("set judge.model, judge.rules or judge.api=terminal")
    if judge.url:
        _check_url(judge.url, "judge")
    if judge.max_usd is not None and not judge.prices.are_set:
        raise UserError("judge.max_usd needs judge.prices; for a free judge set judge.max_usd=null")


def _check_context(context: ContextConfig) -> None:
    if context.force_at and context.force_at > context.window:
        raise UserError(f"context.force_at is above context.window={context.window}")
    if context.force_at and context.strategy == "none":
        raise UserError("context.strategy=none never compacts: use threshold with context.force_at")
    if context.strategy == "keep_last" and not context.keep_turns:
        raise UserError("context.strategy=keep_last needs context.keep_turns of 1 or more")
    for key in ("summary_tokens", "reply_tokens"):
        if (getattr(context, key) or 8) >= context.window:
            raise UserError(f"context.window={context.window} leaves no room for context.{key}")


def _check_grpo(config: Config) -> None:
    policy = config.policy
    if policy.backend == "chat":
        raise UserError("GRPO trains on sampled token ids, and policy.backend=chat gives none")
    if config.runtime == "local" and policy.backend != "local":
        raise UserError("GRPO with runtime=local samples in process: set policy.backend=local")
    check_sampler_request(policy, "policy", trains=True)
    if config.grpo.cost_weight and not config.prices.are_set:
        raise UserError("grpo.cost_weight needs prices: set prices.preset, or input and output")
    if policy.temperature == 0 or policy.top_p not in (None, 1):
        raise UserError("GRPO needs policy.temperature above 0 and policy.top_p=1")


def _required(value: str | None, key: str) -> str:
    if not value:
        raise UserError(f"{key} is not set")
    return value
