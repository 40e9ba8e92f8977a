"""Differences between arms, task by task."""

from collections.abc import Iterator, Mapping
from itertools import combinations
from statistics import fmean
from typing import Any

from autocompact.evaluate.arm import Arm
from autocompact.evaluate.intervals import estimates
from autocompact.evaluate.summary import READINGS

type ByTask = Mapping[str, float]


def differences(arms: Mapping[str, Arm]) -> Iterator[dict[str, Any]]:
    """Each arm less each that solves fewer, over the tasks that they share. The best come first."""
    ranked = sorted(arms.items(), key=lambda named: _rank(named[1]))
    for (name, arm), (other_name, other) in combinations(ranked, 2):
        budgets = [budget for budget in arm.budgets if budget in other.budgets]
        keys = [(None, ""), *((budget, reading) for budget in budgets for reading in READINGS)]
        solved, *curve = _paired([(arm.solved(*key), other.solved(*key)) for key in keys])
        if not solved:
            continue
        [cost] = _paired([(arm.means(lambda e: e.cost_usd), other.means(lambda e: e.cost_usd))])
        found = dict(zip(keys[1:], curve, strict=True))
        yield {
            "arm": name,
            "against": other_name,
            "tasks": len(arm.planned.keys() & other.planned.keys()),
            "solved": solved,
            "cost_usd": cost,
            "budgets": [{"usd": usd, **{r: found[usd, r] for r in READINGS}} for usd in budgets],
        }


def _rank(arm: Arm) -> tuple[float, float]:
    """Among arms that solve as many, the cheaper is the better."""
    return -fmean(arm.solved().values()), sum(episode.cost_usd for episode in arm.episodes)


def _paired(pairs: list[tuple[ByTask, ByTask]]) -> list[dict[str, Any] | None]:
    tasks = sorted(pairs[0][0].keys() & pairs[0][1].keys())
    if not tasks:
        return [None] * len(pairs)
    return [*estimates([[one[task] - other[task] for task in tasks] for one, other in pairs])]
