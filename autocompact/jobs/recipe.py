"""From a recipe file and `key=value` overrides to typed settings."""

import difflib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from autocompact.config import EDITION, Config, EvaluationConfig, PricesConfig, TimingConfig
from autocompact.config.overrides import Settings, check_references, read_override, read_recipe
from autocompact.errors import UserError
from autocompact.jobs.lineage import apply_model_cards
from autocompact.jobs.sections import check_used, own_sections
from autocompact.records.folder import stored_edition
from autocompact.utils.files import find, read_yaml

FORKS = "forks"  # The run folder, within an evaluation's, of its timing measurement.
DEFAULT_ARM = {"evaluate": "default", "collect": "collect", "optimize": "optimize"}
_ARM_KEYS = {
    "policy",
    "agent",
    "context",
    "limits",
    "prices",
    "compressor",
    "prompts",
    "concurrency",
}
_RUN_FILES = {
    "episodes",
    "checkpoints",
    "model",
    "preds",
    "discarded",
    "grades",
    "data",
    "check",
    "logs",
    "official",
    "adapter",
    "replays",
    FORKS,
}
_TASK_COMMAND_KEYS = ("tasks", "grader", "sandbox", "images", "limits", "concurrency", "retries")


@dataclass(frozen=True)
class Job:
    """One stage of a recipe, or the recipe's own job, with the settings of each of its arms.

    An arm is a variant of the settings that runs on the same tasks. Only an evaluation has more
    than one.
    """

    config: Config
    arms: dict[str, Config]

    @property
    def configs(self) -> list[Config]:
        """Every set of settings under which the job runs a policy."""
        measures = self.config.job == "evaluate" and self.config.timing.after_steps
        return [*self.arms.values(), *([trunk_settings(self.config)] if measures else [])]


def trunk_settings(config: Config) -> Config:
    """Return the settings of a timing measurement's episodes, which may not choose to compact."""
    return replace(
        config,
        out=str(Path(config.out, FORKS)),
        context=replace(config.context, strategy="held"),
        tasks=replace(config.tasks, validate=False),
        evaluation=EvaluationConfig(budgets=(), gold=False, network=config.evaluation.network),
        timing=TimingConfig(),
        arms={},
        stages={},
    )


def load_recipe(path: Path, overrides: Sequence[str] = ()) -> list[Job]:
    """Return the recipe's stages in their order, and then its own job."""
    return _load(path.name, read_recipe(path), overrides)


def _load(
    name: str, recipe: Settings, overrides: Sequence[str], is_stored: bool = False
) -> list[Job]:
    """Merge the recipe, its hardware preset and the overrides, and return the checked jobs."""
    words = [*map(read_override, overrides)]
    given = reduce(_merged, words, dict[str, Any]())
    hardware = given.get("hardware", recipe.get("hardware"))
    preset = read_recipe(find(str(hardware), "configs/hardware", ".yaml")) if hardware else {}
    check_references([recipe, preset, given])
    try:
        merged: Any = OmegaConf.merge({"out": f"runs/{Path(name).stem}"}, recipe, preset, *words)
        if not merged.out or not isinstance(merged.out, str):
            raise UserError("`out` must name a folder")
        out = Path(merged.out).expanduser()
        merged.out = str(out.absolute())
        settings: Any = OmegaConf.to_container(merged, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} is not set") from error
    except (OmegaConfBaseException, RecursionError, TypeError, ValueError) as error:
        raise UserError(f"{name}: {str(error).partition('    full_key')[0]}") from error
    stages = _typed(settings, "").stages
    begun = [Path(settings["out"], folder) for folder in ("", *stages)]
    settings.setdefault("edition", stored_edition(begun) or EDITION)
    shared = {key: value for key, value in settings.items() if key not in ("stages", "arms")}
    jobs = []
    for name, stage in stages.items():
        if name in _RUN_FILES or stage.keys() & {"out", "stages"}:
            raise UserError(f"stages.{name} has a reserved name, or sets `out` or `stages`")
        folder = {"out": f"{settings['out']}/{name}"}
        jobs.append(_job(_merged(shared, stage) | folder, f"stages.{name}."))
    jobs.append(_job(settings, ""))
    kinds = {name: job.config.job for name, job in zip([*stages, ""], jobs, strict=True)}
    # With another `job`, a recipe's other sections are meant to be left out.
    check_used(given if is_stored or "job" in given else _merged(recipe, given), stages, kinds)
    if not out.is_absolute() and any(job.config.runtime == "ray" for job in jobs):
        raise UserError("on Ray, `out` must be an absolute path that all nodes share")
    apply_model_cards([config for job in jobs for config in (job.config, *job.arms.values())])
    return jobs


def load_settings(source: str, overrides: Sequence[str]) -> Config:
    """Return the settings for a command that takes a task set and no recipe."""
    for override in overrides:
        if not override.startswith(_TASK_COMMAND_KEYS) or override.startswith("tasks.source"):
            raise UserError(f"`{override}`: the keys here are {', '.join(_TASK_COMMAND_KEYS)}")
    cores = len(os.sched_getaffinity(0))
    [job] = _load("settings", {"concurrency": cores}, overrides)
    return replace(job.config, tasks=replace(job.config.tasks, source=source))


def load_stored(config: Config, out: str, overrides: Sequence[str], repeats: int = 1) -> Job:
    """Return a job that runs new episodes in this process, with a stored run's settings."""
    plain = {
        "job": "evaluate",
        "runtime": "local",
        "out": out,
        "repeats": repeats,
        "hardware": None,
    }
    others: dict[str, Any] = {"arms": {}, "stages": {}, "timing": {}, "evaluation": {}}
    return _load("settings", msgspec.to_builtins(config) | plain | others, overrides, True)[-1]


def load_prices(overrides: Sequence[str]) -> PricesConfig:
    """Return the prices that these `prices.*` overrides give."""
    if others := [override for override in overrides if not override.startswith("prices")]:
        raise UserError(f"`{others[0]}`: the keys here are those of prices, such as prices.preset")
    return _load("settings", {}, overrides)[0].config.prices


def _job(settings: dict[str, Any], place: str) -> Job:
    config, arms = own_sections(_typed(settings, place)), {}
    if config.arms and config.job != "evaluate":
        raise UserError(f"{place}arms: only an evaluation has arms")
    for name, arm in config.arms.items():
        arms[name] = own_sections(_typed(_merged(settings, arm), f"{place}arms.{name}."))
        if fixed := arm.keys() - _ARM_KEYS:
            raise UserError(f"{place}arms.{name}: `{min(fixed)}` must be the same for all arms")
    if config.job == "evaluate" and config.evaluation.reference not in (None, *arms):
        raise UserError(f"{place}evaluation.reference names no arm")
    if config.job == "evaluate" and config.timing.fixed not in (None, *arms):
        raise UserError(f"{place}timing.fixed names no arm")
    return Job(config, arms or {DEFAULT_ARM.get(config.job, "train"): config})


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: _merged(base[key], value)
        if isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in changes.items()
    }


def _typed(settings: dict[str, Any], place: str) -> Config:
    checked = _check_names(settings, msgspec.inspect.type_info(Config), place)
    try:
        return msgspec.convert(checked, Config, strict=False)
    except msgspec.ValidationError as error:
        fault, _, key = str(error).rpartition("`$.")
        raise UserError(f"{place}{key.rstrip('`')}: {fault.partition(' - at ')[0]}") from error


def _with_preset(prices: dict[str, Any]) -> dict[str, Any]:
    """Return the prices with their preset's values filled in."""
    if not prices.get("preset"):
        return prices
    path = find(str(prices["preset"]), "configs/prices", ".yaml")
    preset = read_yaml(path, msgspec.inspect.type_info(PricesConfig))
    if not preset.keys() >= {"input", "output"}:
        raise UserError(f"{path} must set `input` and `output`")
    if prices.keys() & {"input", "cached", "output"}:  # The preset's source did not give these.
        preset |= {"source": "", "date": ""}
    return {**preset, **prices}


def _check_names(value: Any, kind: msgspec.inspect.Type, place: str) -> Any:
    """Refuse an unknown key or choice, with a hint. Return the value with lower-case choices."""
    if isinstance(kind, msgspec.inspect.LiteralType):
        if str(value).lower() not in kind.values or value is None:
            choices = ", ".join(map(str, kind.values))
            raise UserError(f"{place[:-1]} cannot be {value!r}: use {choices}")
        return value.lower()
    if not (isinstance(kind, msgspec.inspect.StructType) and isinstance(value, dict)):
        return value
    if kind.cls is PricesConfig:
        value = _with_preset(value)
    known = {field.name: field.type for field in kind.fields}
    for key in value:
        if key not in known:
            inner = [
                f"{section}.{key}"
                for section, within in known.items()
                if key in (each.name for each in getattr(within, "fields", ()))
            ]
            close = inner or difflib.get_close_matches(str(key).lower(), known, n=1)
            hint = f"did you mean {place}{close[0]}?" if close else f"try {', '.join(known)}"
            raise UserError(f"unknown key {place}{key}: {hint}")
    return {key: _check_names(item, known[key], f"{place}{key}.") for key, item in value.items()}
