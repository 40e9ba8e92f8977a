"""Differences between arms, task by task."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any

from autocompact.evaluate.arm import Arm
from autocompact.evaluate.intervals import cost_difference, rate_difference
from autocompact.evaluate.summary import READINGS


def differences(arms: Mapping[str, Arm]) -> Iterator[dict[str, Any]]:
    """Yield each arm less each that solves fewer, the best first.

    A pair is compared on the tasks for which both have all their grades, so an error is no loss.
    """
    ranked = sorted(arms.items(), key=lambda named: _rank(named[1]))
    for (name, arm), (other_name, other) in combinations(ranked, 2):
        if tasks := sorted(arm.whole_tasks & other.whole_tasks):
            yield {"arm": name, "against": other_name, **_compared(arm, other, tasks)}


def _compared(arm: Arm, other: Arm, tasks: Sequence[str]) -> dict[str, Any]:
    def less(one: Mapping[str, float], another: Mapping[str, float]) -> list[float]:
        return [one[task] - another[task] for task in tasks]

    def solved(*key: Any) -> dict[str, Any]:
        return rate_difference(less(arm.solved(*key), other.solved(*key)))

    costs = (each.means(lambda episode: episode.cost_usd) for each in (arm, other))
    budgets = [budget for budget in arm.budgets if budget in other.budgets]
    return {
        "tasks": len(tasks),
        "solved": solved(),
        "cost_usd": cost_difference(less(*costs)),
        "budgets": [{"usd": usd, **{r: solved(usd, r) for r in READINGS}} for usd in budgets],
    }


def _rank(arm: Arm) -> tuple[float, float]:
    """Among arms that solve as many, the cheaper is the better."""
    solved = [share for task, share in arm.solved().items() if task in arm.whole_tasks]
    return -fmean(solved or [0]), sum(episode.cost_usd for episode in arm.episodes)
