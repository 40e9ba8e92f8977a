"""Which sections of a recipe each job takes, and what it asks of its episodes."""

import logging
from collections.abc import Mapping
from functools import reduce
from typing import Any

import msgspec
from msgspec.structs import replace

from autocompact.config import Config, Mode
from autocompact.config.overrides import Settings, leaves
from autocompact.errors import UserError

log = logging.getLogger(__name__)

# An unused one of these keys gets only a warning, as a script may give them to several recipes.
# Ignoring them is harmless, unlike ignoring a cap or a length.
_ADDRESSES = {"model", "url", "api_key_env", "rules", "data"}
# The jobs that use each section or key. Every job uses those that are not listed.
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


def own_sections(config: Config) -> Config:
    """Return the settings with every other job's section at its defaults.

    Stages inherit a recipe's keys, and one job's, such as `grpo.kl`, must not act on another.
    """
    defaults = Config()
    # A conversation reads `judge`, and vLLM must not be given the key that it names.
    sections = [keys[0] for keys in _USERS if keys[0] not in ("judge", "repeats")]
    foreign = [name for name in sections if config.job not in _USERS[name,]]
    return replace(config, **{name: getattr(defaults, name) for name in foreign})


def mode_of(config: Config) -> Mode:
    """Return what the job asks of its episodes and grades."""
    trains = config.job in ("collect", "grpo")
    return Mode(trains, official=config.job != "grpo", network=config.evaluation.network)


def gpus_of(config: Config) -> int:
    """Return the number of GPUs that the job takes on Ray."""
    cluster = config.cluster
    learns, samples = config.job in ("sft", "grpo"), config.job != "sft" and config.policy.in_job
    learners = cluster.learner_nodes * cluster.learner_gpus
    return learns * learners + samples * cluster.sampler_nodes * cluster.sampler_gpus


def check_used(given: Settings, stages: Settings, kinds: Mapping[str, str]) -> None:
    """Refuse a setting that no job would heed, such as a judge's cap in an evaluation.

    `kinds` has each stage's kind of job by its name, and under "" that of the recipe's own.
    """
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
