"""Applies and checks a recipe's `request` key, which adds, moves or removes a request's fields."""

from collections.abc import Mapping
from typing import Any

from autocompact.config import PolicyConfig
from autocompact.errors import UserError

# With these values the sampler's distribution is the one that the learner computes. Each is always
# sent, because vLLM fills a missing field from the checkpoint's generation config.
NEUTRAL = {
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
LOCAL_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# Users may not set these: recording token ids and continuing interrupted replies depend on them.
_OURS_WITH_IDS = {"prompt", "max_tokens", "logprobs", "return_token_ids", "stop", "stop_token_ids"}


def amended(
    body: Mapping[str, Any], changes: Mapping[str, Any], unsent: Mapping[str, Any] = {}
) -> dict[str, Any]:
    """Merge `changes` into a request's body.

    Null removes a field. The value `$name` moves our field of that name there, or sends one of the
    `unsent` values, such as the seed.
    """
    known, moved = {**unsent, **body}, set()

    def merged(base: Any, change: Any) -> Any:
        if isinstance(change, str) and change[:1] == "$" and change[1:].isidentifier():
            if change[1:] not in known:
                raise UserError(f"`request` names {change}, but the fields are {', '.join(known)}")
            moved.add(change[1:])
            return known[change[1:]]
        if not isinstance(change, Mapping):
            return change
        base = base if isinstance(base, Mapping) else {}
        whole = {**base, **{key: merged(base.get(key), item) for key, item in change.items()}}
        return {key: item for key, item in whole.items() if item is not None}

    result = merged(body, changes)
    return {key: item for key, item in result.items() if key in changes or key not in moved}


def check_request(request: Mapping[str, Any], role: str) -> None:
    """Raise `UserError` if the fields ask for a streamed reply, which is not supported."""
    if request.get("stream"):
        raise UserError(f"{role}.request.stream: replies are read whole")


def check_sampler_request(policy: PolicyConfig, role: str, trains: bool) -> None:
    """Refuse a field that a sampler of token ids would ignore, or that GRPO cannot follow."""
    if not isinstance(policy.template_options, dict):
        raise UserError(f"{role}.request.chat_template_kwargs must be a mapping")
    for name, value in policy.sampler_request.items():
        key = f"{role}.request.{name}"
        if name in NEUTRAL and value == NEUTRAL[name]:
            continue
        if trains:
            raise UserError(
                f"{key} would make the sampler differ from the learner: GRPO takes only "
                "policy.temperature and policy.request.chat_template_kwargs"
            )
        if name in _OURS_WITH_IDS:
            raise UserError(f"{key} is needed for exact token ids, so only backend=chat takes it")
        if policy.backend == "local" and name not in LOCAL_FIELDS:
            raise UserError(f"{key}: backend=local takes {', '.join(LOCAL_FIELDS)}")
        if policy.backend == "local" and not isinstance(value, int | float | None):
            raise UserError(f"{key} must be a number")
