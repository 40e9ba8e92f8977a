"""Describes the settings that shape an arm's results, and finds those in which arms differ."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from autocompact.config import RolloutConfig
from autocompact.report.tables import Table, budget


class Setting(NamedTuple):
    """The value of one setting, and the text that a report shows for it."""

    value: Any  # What is compared. A file or folder counts by its content.
    shown: str


type Settings = dict[str, Setting]
_MAIN = {
    "policy.model": "the model {}",
    "tasks": "the tasks {}",
    "context.window": "a window of {} tokens",
    "limits.steps": "at most {} steps",
}


def describe(config: RolloutConfig, identity: Mapping[str, Any]) -> Settings:
    """Return the settings that shape an arm's results, with its prices.

    `identity` is the arm's entry in the run's manifest, which holds all that a resume must keep.
    """
    found = {key: Setting(value, _spelled(value)) for key, value in identity.items()}
    names = {"policy.model": config.policy.model, "tasks": config.tasks.source}
    names |= {"prompts": config.prompts, "compressor.model": config.compressor.model}
    found |= {key: Setting(identity[key], name) for key, name in names.items() if key in identity}
    rates = config.prices.input, config.prices.cached_rate, config.prices.output
    return found | {"prices": Setting(rates, " / ".join(map(budget, rates)))}


def differing(arms: Mapping[str, Settings]) -> dict[str, list[str]]:
    """Return each setting that is not the same for all arms, with each arm's value."""
    found = {}
    for key in next(iter(arms.values()), {}):
        settings = [arm[key] for arm in arms.values() if key in arm]
        if len(settings) == len(arms) and any(s.value != settings[0].value for s in settings):
            alike = len({setting.shown for setting in settings}) == 1
            found[key] = [_spelled(s.value) if alike else s.shown for s in settings]
    if "context.strategy" in found:  # Different strategies have different files anyway.
        found.pop("the strategy's files", None)
    return found


def differing_table(arms: Mapping[str, Settings]) -> Table:
    """Return a table of the settings that differ, with one column for each arm."""
    return [["setting", *arms], *([key, *values] for key, values in differing(arms).items())]


def in_common(arms: Mapping[str, Settings]) -> Iterator[str]:
    """Yield a phrase for each main setting that all arms share."""
    first, others = next(iter(arms.values()), {}), differing(arms)
    for key, words in _MAIN.items():
        if key in first and key not in others:
            yield words.format(first[key].shown)


def _spelled(value: Any) -> str:
    if value is None:
        return "unset"
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
