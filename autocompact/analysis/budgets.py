"""Finds where a spending budget would have stopped an episode.

The agent never learns its budget, so an episode under a smaller budget is a prefix of the whole
episode. One rollout therefore gives the outcome under every budget.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from math import floor, log10
from pathlib import Path

from msgspec import Struct

from autocompact.config import ConversationConfig, EvaluationConfig
from autocompact.episode import FORMAT_VERSION, Episode, Grade, Interim, patches_after
from autocompact.records.cost import Meter
from autocompact.records.folder import read_episodes, read_manifest
from autocompact.utils.files import read_json, write_json

PUBLISHED = (0.1, 0.25, 0.5, 1.0, 2.0, 4.0)  # In USD, from arXiv 2610.02163.
_FILE = "budgets.json"
_SCALES = ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1,))  # The finest that gives few enough is used.
_MOST = 10  # There are few budgets, because each may need one more grade for every episode.


@dataclass(frozen=True)
class BudgetStop:
    """The state of an episode at the moment when a budget would have stopped it."""

    calls: int  # The number of model calls that were acted on.
    patch: bytes  # The agent's changes by then.
    submitted: bool  # Whether the agent had submitted by then.
    cost_usd: float  # This includes the call that exceeds the budget.
    verdict: Grade | Interim | None  # None until the patch is graded.


class _Chosen(Struct):
    format: int
    budgets: list[float]


def budgets_of(run: Path, settings: EvaluationConfig, arm: ConversationConfig) -> list[float]:
    """Return the budgets, in USD, at which an arm is reported. An arm with no prices has none.

    Budgets above the arm's own `limits.usd` are left out, because its episodes never ran that far.
    """
    if not arm.prices.are_set:
        return []
    budgets: Sequence[float] | None = settings.budgets
    if budgets is None:
        budgets = read_json(run / _FILE, _Chosen).budgets if (run / _FILE).exists() else PUBLISHED
    return sorted({usd for usd in budgets if usd <= (arm.limits.usd or usd)})


def record_budgets(run: Path, evaluation: EvaluationConfig) -> None:
    """Choose the default budgets once the episodes' costs are known, and store them."""
    if evaluation.budgets is not None:
        return
    manifest, costs = read_manifest(run), []
    for arm in manifest.identity:
        if (settings := manifest.settings(arm)).prices.are_set:
            costs += [Meter(e, settings).total() for e in read_episodes(run, arm, True) if e.grade]
    write_json(run / _FILE, _Chosen(FORMAT_VERSION, sorted({*PUBLISHED, *spanning(costs)})))


def spanning(costs: Sequence[float]) -> list[float]:
    """Return round budgets that reach from below the lowest cost to at least the highest.

    They come from fixed scales, so that two runs have budgets in common.
    """
    if not (paid := [cost for cost in costs if cost > 0]):
        return []
    powers = range(floor(log10(min(paid))) - 1, floor(log10(max(paid))) + 2)
    for steps in _SCALES:
        scale = [float(f"{step}e{power}") for power in powers for step in steps]
        found = scale[bisect_left(scale, min(paid)) - 1 : bisect_left(scale, max(paid)) + 1]
        if len(found) <= _MOST:
            break
    return found


def stops(episode: Episode, spent: Sequence[float], budgets: Sequence[float]) -> list[BudgetStop]:
    """Return where each budget stops the episode. `spent` is the cost after 0, 1, 2, ... calls."""
    made, reached = len(episode.exchanges), [bisect_right(spent, usd) - 1 for usd in budgets]
    wanted = {*reached, *episode.interims}
    after = enumerate(patches_after(episode.exchanges) if wanted else (), 1)
    patches = {0: b""} | {calls: patch for calls, patch in after if calls in wanted}
    patches[made] = episode.patch
    verdicts: dict[bytes, Grade | Interim | None] = {b"": Grade(False)}
    verdicts |= {patches[calls]: interim for calls, interim in episode.interims.items()}
    verdicts[episode.patch] = episode.grade
    found = []
    for calls in reached:
        submitted, patch = calls == made and episode.reason == "submitted", patches[calls]
        paid = spent[min(calls + 1, made)]
        found.append(BudgetStop(calls, patch, submitted, paid, verdicts.get(patch)))
    return found
