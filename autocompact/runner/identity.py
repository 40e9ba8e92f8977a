"""What must stay the same for a run to be resumed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from autocompact.config import Config, JudgeConfig
from autocompact.files import find, find_model, read_text
from autocompact.hashing import digest
from autocompact.prompts import load_prompts, load_protocol
from autocompact.runner.admit import validates
from autocompact.tasks.task import Task

_EPISODES = ("context", "limits", "sandbox")
_SECTIONS = {
    "collect": _EPISODES,
    "evaluate": _EPISODES,
    "grpo": (*_EPISODES, "grpo"),
    "sft": ("sft",),
    "pretrain": ("pretrain",),
}
# A run may be made longer, and measured anew. The examples count by their content.
_FREE = (
    *(f"grpo.{key}" for key in "steps eval_every max_gap max_error_rate stall_seconds".split()),
    *(f"sft.{key}" for key in "validate_every check_tasks max_tokens too_long".split()),
)
_SAMPLE_BYTES = 1 << 20


def identity(config: Config, tasks: Sequence[Task] = ()) -> dict[str, Any]:
    """Files count by content, so a run may be moved. Speed, addresses and prices are free."""
    policy = config.policy
    found: dict[str, Any] = {
        f"{section}.{key}": value
        for section in _SECTIONS[config.job]
        for key, value in msgspec.to_builtins(getattr(config, section)).items()
    }
    for key in _FREE:
        found.pop(key, None)
    template = policy.template and find(policy.template, "configs/templates", ".jinja")
    served = not policy.in_job and config.job not in ("sft", "grpo")
    found |= {
        "job": config.job,
        "seed": config.seed,
        "prompts": digest(load_prompts(config.prompts)),
        "policy.backend": policy.backend,
        "policy.model": policy.model if served else _model(policy.model),
        "policy.tokenizer": _model(policy.tokenizer),
        "policy.template": digest(read_text(template)) if template else None,
        "policy.temperature": policy.temperature,
        "policy.top_p": policy.top_p,
    }
    if config.limits.usd:  # Then they decide where an episode stops.
        found["prices"] = [config.prices.input, config.prices.cached_rate, config.prices.output]
    if tasks:
        found["tasks"] = f"{len(tasks)} tasks with hash {digest(tasks)[:12]}"
        found["tasks.validate"] = validates(config)
    if config.job in ("collect", "evaluate"):
        found["repeats"] = config.repeats
    if config.job in ("sft", "grpo"):
        found["runtime"] = config.runtime
        for key in ("max_grad_norm", "lora_rank", "lora_alpha"):
            found[f"learner.{key}"] = getattr(config.learner, key)
    return found | (_judge(config.judge) if config.job == "collect" else {})


def _judge(judge: JudgeConfig) -> dict[str, Any]:
    protocol = load_protocol(judge.protocol)
    found = {
        "kind": judge.kind,
        "rules": judge.rules,
        "continuation_turns": judge.continuation_turns,
    }
    if judge.kind != "rules":
        found["protocol"] = f"version {protocol.version} with hash {digest(protocol.text)[:12]}"
    if judge.kind == "model":
        found |= {key: getattr(judge, key) for key in ("model", "temperature", "reasoning_effort")}
    return {f"judge.{key}": value for key, value in found.items()}


def _model(name: str | None) -> str | None:
    """A folder counts by each file's size and ends, since reading all weights takes minutes."""
    if not name or not (folder := Path(find_model(name))).is_dir():
        return name
    samples = []
    for path in sorted(folder.iterdir()):
        if path.suffix in (".safetensors", ".bin", ".json", ".jinja"):
            with path.open("rb") as file:
                head = file.read(_SAMPLE_BYTES)
                file.seek(max(0, path.stat().st_size - _SAMPLE_BYTES))
                samples.append(digest(path.name, file.tell(), head, file.read()))
    return f"a folder with hash {digest(samples)[:12]}"
