"""A run's identity: the settings and files that must stay the same for it to be resumed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from autocompact.compaction import find_strategy
from autocompact.config import Config, HelperConfig, PolicyConfig
from autocompact.config.prompts import load_prompts, load_protocol
from autocompact.jobs.admit import validates
from autocompact.records.folder import record_manifest
from autocompact.tasks.task import InlineFiles, Task
from autocompact.utils import plugins
from autocompact.utils.files import find, find_model, read_text
from autocompact.utils.hashing import digest

_EPISODES = ("agent", "context", "limits", "sandbox")
_SECTIONS = {
    "collect": _EPISODES,
    "evaluate": _EPISODES,
    "optimize": (*_EPISODES, "optimize"),
    "grpo": (*_EPISODES, "grpo"),
    "sft": ("sft",),
    "pretrain": ("pretrain",),
}
# These keys may change, so that a run can be made longer or measured anew. SFT's examples are
# identified by their content, and not by the keys that select them.
_FREE = (
    "limits.test_seconds",  # A higher limit regrades the patches that timed out.
    *("context.guideline", "context.rubric", "optimize.prompts"),  # Their contents are hashed.
    *(
        f"grpo.{key}"
        for key in "steps max_tokens eval_every max_gap max_error_rate stall_seconds".split()
    ),
    *(f"sft.{key}" for key in "validate_every check_tasks max_tokens too_long".split()),
)
_SAMPLE_BYTES = 1 << 20


def identity(config: Config, tasks: Sequence[Task] = ()) -> dict[str, Any]:
    """Return the values that must not change when the run is resumed, by key.

    Files are identified by their content, so a run may be moved. Keys for speed and addresses are
    left out, and so are prices, unless they affect the episodes or the rewards.
    """
    found: dict[str, Any] = {
        f"{section}.{key}": value
        for section in _SECTIONS[config.job]
        for key, value in msgspec.to_builtins(getattr(config, section)).items()
    }
    for key in _FREE:
        found.pop(key, None)
    found |= {
        "job": config.job,
        "seed": config.seed,
        "edition": config.edition,
        "prompts": digest(load_prompts(config)),
        **_policy("policy", config.policy, trained=config.job in ("sft", "grpo")),
    }
    if "context.strategy" in found:
        found |= {"grader": config.grader, **_strategy(config)}
    if config.job == "evaluate":
        found["evaluation.network"] = config.evaluation.network
    if config.job == "optimize":
        found |= _helper("optimizer", config.optimizer)
    if config.limits.usd or config.context.tail_guard or config.grpo.cost_weight:
        both = config.prices, config.compressor_prices
        found["prices"] = [[prices.input, prices.cached_rate, prices.output] for prices in both]
    if tasks:
        found["tasks"] = f"{len(tasks)} tasks with hash {digest(_placeless(tasks, config))[:12]}"
        found["tasks.validate"] = validates(config)
    if config.job == "grpo" and config.grpo.eval_share:
        found["tasks.split_by"] = config.tasks.split_by
    if config.job in ("collect", "evaluate", "optimize"):
        found["repeats"] = config.repeats
    if config.job in ("sft", "grpo"):
        found["runtime"] = config.runtime
        for key in ("max_grad_norm", "lora_rank", "lora_alpha"):
            found[f"learner.{key}"] = getattr(config.learner, key)
    return _by_content(found | (_judge(config) if config.job == "collect" else {}))


def record_run(
    config: Config, identities: dict[str, dict[str, Any]], arms: Mapping[str, Config] | None = None
) -> None:
    """Write the run's manifest, or refuse to resume a run that has another identity."""
    by_protocol = config.job == "collect" and config.judge.kind != "rules"
    protocol = load_protocol(config).text if by_protocol else None
    record_manifest(Path(config.out), config, identities, arms, protocol)


def _by_content(found: dict[str, Any]) -> dict[str, Any]:
    """Return the identity with each plug-in's fingerprint in place of its name."""
    keys = ["agent.loop", "grader", "sandbox.backend", "grpo.reward", "grpo.loss"]
    # Stored runs have the names of these two, so their files' hashes stand under other keys.
    keys += [
        k for k in ("context.strategy", "judge.rules") if plugins.is_object(found.get(k) or "")
    ]
    found |= {key: plugins.fingerprint(found[key]) for key in keys if found.get(key)}
    if "agent.tools" in found:
        found["agent.tools"] = [*map(plugins.fingerprint, found["agent.tools"])]
    return found


def _placeless(tasks: Sequence[Task], config: Config) -> Sequence[Task]:
    """Return the tasks without their corpus's path, so that a corpus may be moved.

    Its listing identifies it. Runs of edition 1 (the first version of the defaults) hashed the path
    too, and still do.
    """
    if config.edition == 1:
        return tasks
    nowhere = InlineFiles({})
    return [msgspec.structs.replace(t, repository=nowhere) if t.answers else t for t in tasks]


def _policy(key: str, policy: PolicyConfig, trained: bool = False) -> dict[str, Any]:
    template = policy.template and find(policy.template, "configs/templates", ".jinja")
    found = {
        "backend": policy.backend,
        "model": model_identity(policy.model) if policy.in_job or trained else policy.model,
        "tokenizer": model_identity(policy.tokenizer),
        "template": digest(read_text(template)) if template else None,
        "temperature": policy.temperature,
        "top_p": policy.top_p,
        "api": policy.api,
        "request": policy.request,
    }
    return {f"{key}.{name}": value for name, value in found.items()}


def _helper(key: str, helper: HelperConfig) -> dict[str, Any]:
    return _policy(key, helper) | {f"{key}.window": [helper.window, helper.reply_limit]}


def _strategy(config: Config) -> dict[str, Any]:
    context = config.context
    found = {"the strategy's files": digest(find_strategy(context.strategy)(context).inputs())[:12]}
    if (source := context.strategy.rpartition(":")[0]).endswith(".py"):
        found["the strategy's code"] = digest(read_text(Path(source).expanduser()))[:12]
    return found | (_helper("compressor", config.compressor) if context.may_compress else {})


def _judge(config: Config) -> dict[str, Any]:
    judge, protocol = config.judge, load_protocol(config)
    found: dict[str, Any] = {
        "kind": judge.kind,
        "rules": judge.rules,
        "continuation_turns": judge.continuation_turns,
    }
    if judge.rules:
        found["code"] = plugins.fingerprint(judge.rules)
    if judge.kind != "rules":
        found["protocol"] = f"version {protocol.version} with hash {digest(protocol.text)[:12]}"
    if judge.kind == "model":
        keys = "model", "temperature", "reasoning_effort", "request"
        found |= {key: getattr(judge, key) for key in keys}
    return {f"judge.{key}": value for key, value in found.items()}


def model_identity(name: str | None) -> str | None:
    """Return a model's name, or for a folder a hash of its files.

    Only each file's name, size and two ends are hashed, as reading all the weights takes minutes.
    """
    if not name or not (folder := Path(find_model(name))).is_dir():
        return name
    samples = []
    for path in sorted(folder.iterdir()):
        if path.suffix in (".safetensors", ".bin", ".json", ".jinja") and path.name[0] != ".":
            with path.open("rb") as file:
                head = file.read(_SAMPLE_BYTES)
                file.seek(max(0, path.stat().st_size - _SAMPLE_BYTES))
                samples.append(digest(path.name, file.tell(), head, file.read()))
    return f"a folder with hash {digest(samples)[:12]}"
