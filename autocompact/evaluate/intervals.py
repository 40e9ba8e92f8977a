"""95% intervals. The task is the unit: its repeats are not independent of each other."""

from collections.abc import Sequence
from math import sqrt
from statistics import NormalDist, fmean
from typing import Any

import numpy as np

_Z = NormalDist().inv_cdf(0.975)
_RESAMPLES = 10_000
_DRAWS_AT_ONCE = 2_000_000
type Interval = tuple[float, float]


def rate_interval(shares: Sequence[float], episodes: int) -> Interval:
    """Wilson's, from each task's share of successes. The sample counts as so many independent
    episodes as would vary as much: at least one for each task, and at most all."""
    rate, tasks = fmean(shares), len(shares)
    variance = fmean((share - rate) ** 2 for share in shares) / tasks
    size = max(tasks, min(episodes, rate * (1 - rate) / variance)) if variance else tasks
    middle = rate + _Z**2 / (2 * size)
    reach = _Z * sqrt(rate * (1 - rate) / size + _Z**2 / (4 * size**2))
    scale = 1 + _Z**2 / size
    return max(0.0, (middle - reach) / scale), min(1.0, (middle + reach) / scale)


def estimates(columns: Sequence[Sequence[float]]) -> list[dict[str, Any]]:
    """Each column's mean and interval. One task shows no spread, so it gives no interval."""
    intervals = bootstrap(columns) if len(columns[0]) > 1 else [None] * len(columns)
    return [{"mean": fmean(c), "interval": i} for c, i in zip(columns, intervals, strict=True)]


def bootstrap(columns: Sequence[Sequence[float]]) -> list[Interval]:
    """The percentile interval of each column's mean. All have one value for each task."""
    return percentiles(resampled_means(columns))


def resampled_means(columns: Sequence[Sequence[float]]) -> Any:
    values, random = np.array(columns, float).T, np.random.default_rng(0)
    tasks, means = len(values), []
    at_once = max(1, _DRAWS_AT_ONCE // tasks)
    for done in range(0, _RESAMPLES, at_once):
        count = min(at_once, _RESAMPLES - done)
        drawn = random.integers(tasks, size=(count, tasks)) + tasks * np.arange(count)[:, None]
        times = np.bincount(drawn.ravel(), minlength=count * tasks).reshape(count, tasks)
        means.append(times @ values / tasks)
    return np.concatenate(means)


def percentiles(resamples: Any) -> list[Interval]:
    low, high = np.quantile(resamples, [0.025, 0.975], axis=0).tolist()
    return list(zip(low, high, strict=True))
