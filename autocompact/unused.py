"""Refuses a setting that no job would heed, such as a judge's cap in an evaluation."""

import logging
from collections.abc import Mapping
from functools import reduce
from typing import Any

import msgspec

from autocompact.config import Config
from autocompact.errors import UserError
from autocompact.overrides import Settings, leaves

log = logging.getLogger(__name__)

# A script may give these to several recipes. Unlike a cap or a length, they promise nothing.
_ADDRESSES = {"model", "url", "api_key_env", "rules", "data"}
_USERS = {
    ("judge", "continuation_turns"): {"collect", "grpo"},
    ("judge",): {"collect"},
    ("sft",): {"sft"},
    ("grpo",): {"grpo"},
    ("pretrain",): {"pretrain"},
    ("learner",): {"sft", "grpo", "pretrain"},
    ("optimize",): {"optimize"},
    ("optimizer",): {"optimize"},
    ("evaluation",): {"evaluate"},
    ("timing",): {"evaluate"},
    ("repeats",): {"collect", "sft", "evaluate", "optimize"},
}


def check_used(given: Settings, stages: Settings, kinds: Mapping[str, str]) -> None:
    """`kinds` has each stage's kind of job by its name, and under "" that of the recipe's own."""
    defaults = msgspec.to_builtins(Config())
    for place, value in leaves(given):
        in_stage = place[0] == "stages"
        names, keys = ([place[1]], place[2:]) if in_stage else ([*kinds], place)
        users = _USERS.get(keys[:2]) or _USERS.get(keys[:1])
        if not users or value == _at(defaults, keys):  # `--dry-run` prints every default.
            continue
        reached = [name for name in names if kinds[name] in users]
        if not reached:
            cause = f"only job={' or '.join(sorted(users))} uses it"
            if keys[-1] not in _ADDRESSES:
                raise UserError(f"{'.'.join(place)} would be ignored: {cause}")
            log.warning("%s is ignored: %s", ".".join(place), cause)
        elif not in_stage and all(_at(stages, (name, *keys)) is not ... for name in reached):
            own = ".".join(["stages", reached[0], *keys])
            raise UserError(f"{'.'.join(place)} would be ignored, as {own} is set: set that")


def _at(settings: Any, keys: tuple[str, ...]) -> Any:
    """Return the value at those keys, or an ellipsis if there is none."""
    return reduce(lambda at, key: at.get(key, ...) if isinstance(at, dict) else ..., keys, settings)
