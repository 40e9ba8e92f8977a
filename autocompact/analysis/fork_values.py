"""Estimates from a timing measurement how much it matters when the agent compacts.

A trunk is an episode that never chose to compact. At some of its steps (the points) it is forked
into branches, some of which compact while the others go on. The oracle compacts each trunk at its
best point. The headroom is the oracle's solve rate less that of a fixed schedule.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import permutations, product
from statistics import fmean
from typing import Any, get_args

import numpy as np
from msgspec import Struct

from autocompact.analysis.behaviour import Phase
from autocompact.analysis.intervals import (
    Estimate,
    cost_difference,
    percentiles,
    rate_difference,
    rate_estimate,
    resampled_means,
)

TIMING = "timing.json"
_LENGTH_BINS = 6
_HALVES = (slice(0, None, 2), slice(1, None, 2))
type ByTask = Mapping[str, float]


class Branches(Struct):
    """The outcomes of the branches that made the same choice at one point."""

    solved: list[bool]
    cost_usd: list[float]  # The cost of each whole episode, with the part before the fork.


class Point(Struct):
    """One state of a trunk, which was continued both with a compaction and without."""

    steps: int
    tokens: int
    phase: Phase
    compact: Branches
    go_on: Branches

    def gain(self, half: slice = slice(None)) -> float:
        """Return the solve rate with a compaction less that without, in `half` of the branches."""
        return fmean(self.compact.solved[half]) - fmean(self.go_on.solved[half])

    @property
    def is_clear(self) -> bool:
        """Whether both halves of the branches agree on which choice is better."""
        return self.gain(_HALVES[0]) * self.gain(_HALVES[1]) > 0


class Trunk(Struct):
    """An episode that never chose to compact, and the points at which it was forked."""

    task: str
    solved: bool
    points: list[Point]

    @property
    def never(self) -> float:
        """The solve rate without compacting: that of the first point's branches that go on.

        A trunk that has no points gives its own outcome.
        """
        return fmean(self.points[0].go_on.solved) if self.points else self.solved


class Measurement(Struct):
    """The content of timing.json."""

    format: int
    trunks: list[Trunk]
    left_out: int  # The number of trunks that are left out because they or a branch had an error.


def summarize_timing(
    found: Measurement, arms: Mapping[str, ByTask], fixed_arm: str | None
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Return the measurement's figures, and the share of the headroom that each arm wins.

    `arms` holds each arm's solve rate by task. The fixed schedule is the arm `fixed_arm`, or else
    the one step that is best over all trunks.
    """
    trunks = found.trunks
    points = [(trunk.task, point) for trunk in trunks for point in trunk.points]
    # Each trunk's moment is chosen on one half of its continuations, and scored on the other.
    oracle = _by_task((t.task, _scored(t, [_best([t], half) for half in _HALVES])) for t in trunks)
    # The fixed step is chosen in hindsight, which can only understate the headroom.
    step = _best(trunks, slice(None))
    fixed = arms.get(fixed_arm or "") or _by_task((t.task, _scored(t, [step] * 2)) for t in trunks)
    headroom = _estimate({task: oracle[task] - fixed[task] for task in oracle}, rate_difference)
    width = max((point.tokens for _, point in points), default=0) // _LENGTH_BINS + 1
    summary = {
        "tasks": len(oracle),
        "points": len(points),
        "left_out": found.left_out,
        "never": _estimate(_by_task((trunk.task, trunk.never) for trunk in trunks)),
        "fixed": _estimate({task: fixed[task] for task in oracle}),
        "fixed_schedule": fixed_arm or step,
        "oracle": _estimate(oracle),
        "headroom": headroom,
        "value": _value(points),
        "by_step": _grouped(points, "steps", lambda point: point.steps),
        "by_length": _grouped(points, "tokens", lambda point: point.tokens // width * width),
        "by_phase": _grouped(points, "phase", lambda point: point.phase, get_args(Phase).index),
    }
    is_real = bool(headroom and headroom["interval"] and headroom["interval"][0] > 0)
    return summary, {
        name: _won(solved, fixed, oracle if is_real else {}) for name, solved in arms.items()
    }


def _best(trunks: Sequence[Trunk], half: slice) -> int | None:
    """Return the step after which compacting gains the most, or None if it gains at no step."""
    gains: dict[int, float] = defaultdict(float)
    for point in (point for trunk in trunks for point in trunk.points):
        gains[point.steps] += point.gain(half)
    return max((step for step in gains if gains[step] > 1e-9), key=gains.__getitem__, default=None)


def _scored(trunk: Trunk, steps: Sequence[int | None]) -> float:
    """Return the trunk's solve rate if it compacts at the steps that its two halves chose.

    Each half's step is scored by the other half's gain there. Scoring it on the same branches would
    also reward picking the luckiest of the trunk's states.
    """
    return trunk.never + fmean(
        sum(point.gain(half) for point in trunk.points if point.steps == step)
        for step, half in zip(steps, reversed(_HALVES), strict=True)
    )


def _won(solved: ByTask, fixed: ByTask, oracle: ByTask) -> dict[str, Any]:
    """Return an arm's gain over the fixed schedule, as a share of the oracle's gain."""
    if not oracle:
        return {"headroom_won": None}
    columns = [[rates[task] - fixed[task] for task in oracle] for rates in (solved, oracle)]
    gains, rooms = resampled_means(columns).T
    [interval] = percentiles((gains / np.maximum(rooms, 1e-9))[:, None])
    return {
        "headroom_won": fmean(columns[0]) / fmean(columns[1]),
        "headroom_won_interval": interval,
    }


def _grouped(
    points: Sequence[tuple[str, Point]],
    name: str,
    key: Callable[[Point], Hashable],
    order: Callable[[Any], int] = int,
) -> list[dict[str, Any]]:
    """Return the value of compacting for each group of points that have the same `key`."""
    groups = defaultdict(list)
    for task, point in points:
        groups[key(point)].append((task, point))
    return [{name: value, **_value(groups[value])} for value in sorted(groups, key=order)]


def _value(points: Sequence[tuple[str, Point]]) -> dict[str, Any]:
    """Return the effect of compacting at these points on the solve rate and the cost.

    `helped` and `destroyed` are how often a branch that compacts does better, or worse, than one
    that goes on. `by_chance` is their baseline: how often one branch that goes on fails where
    another succeeds.
    """
    figures: dict[str, Callable[[Point], float]] = {
        "solved": Point.gain,
        "cost_usd": lambda p: fmean(p.compact.cost_usd) - fmean(p.go_on.cost_usd),
        "helped": lambda p: fmean(a > b for a, b in product(p.compact.solved, p.go_on.solved)),
        "destroyed": lambda p: fmean(a < b for a, b in product(p.compact.solved, p.go_on.solved)),
        "by_chance": lambda p: fmean(a < b for a, b in permutations(p.go_on.solved, 2)),
    }
    methods = {"solved": rate_difference, "cost_usd": cost_difference}
    return {"points": len(points)} | {
        name: _estimate(
            _by_task((task, figure(point)) for task, point in points),
            methods.get(name, rate_estimate),
        )
        for name, figure in figures.items()
    }


def _by_task(values: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Return the mean of the values for each task."""
    listed = defaultdict(list)
    for task, value in values:
        listed[task].append(value)
    return {task: fmean(found) for task, found in listed.items()}


def _estimate(
    by_task: ByTask, method: Callable[[Sequence[float]], Estimate] = rate_estimate
) -> Estimate | None:
    return method([*by_task.values()]) if by_task else None
