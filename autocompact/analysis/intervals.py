"""Computes 95% confidence intervals and significance tests.

The unit of sampling is the task, because the repeats of one task are not independent.
"""

from collections.abc import Sequence
from math import sqrt
from statistics import NormalDist, fmean
from typing import Any

import numpy as np

LEVEL = 0.05
_Z = NormalDist().inv_cdf(1 - LEVEL / 2)
_RESAMPLES = 10_000
_DRAWS_AT_ONCE = 2_000_000
# Differences are rounded to sixtieths of the largest one, which is exact for up to six repeats.
_STEPS = 60
_MOST_EXACT = 2000  # If more tasks than this differ, the normal approximation is as good.
_FEWEST_TASKS = 6  # With fewer tasks, no p-value can be as low as LEVEL.
_JUST = 1e-9  # A difference below this counts as zero.
type Interval = tuple[float, float]
type Estimate = dict[str, Any]


def rate_interval(shares: Sequence[float], episodes: int) -> Interval:
    """Return Wilson's interval for a rate, from each task's share of successes.

    It uses an effective sample size: the number of independent episodes that would have the same
    variance, which is at least the number of tasks and at most `episodes`. The continuity
    correction keeps the coverage when there are few tasks.
    """
    rate, tasks = fmean(shares), len(shares)
    spread = sum((share - rate) ** 2 for share in shares)
    variance = spread / tasks / max(1, tasks - 1)
    size = max(tasks, min(episodes, rate * (1 - rate) / variance)) if variance else tasks

    def end(side: int) -> float:
        if not 0 < (corrected := rate + side / (2 * size)) < 1:
            return float(side > 0)
        reach = _Z * sqrt(corrected * (1 - corrected) / size + _Z**2 / (4 * size**2))
        return (corrected + _Z**2 / (2 * size) + side * reach) / (1 + _Z**2 / size)

    return end(-1), end(1)


def rate_estimate(shares: Sequence[float]) -> Estimate:
    """Return the mean of the tasks' shares of successes, and its interval."""
    within = [min(1.0, max(0.0, share)) for share in shares]  # An estimated share may lie outside.
    return {"mean": fmean(shares), "interval": rate_interval(within, len(within))}


def rate_difference(differences: Sequence[float]) -> Estimate:
    """Estimate a difference of rates from each task's difference, which lies between -1 and 1.

    The interval is Bonett and Price's, which adds one task won and one lost.
    """
    padded = np.array([*differences, -1, 1], float)
    middle, reach = float(padded.mean()), _Z * float(padded.std()) / sqrt(len(padded))
    interval = max(-1.0, middle - reach), min(1.0, middle + reach)
    return _tested(differences, interval if differences[1:] else None)


def cost_difference(differences: Sequence[float]) -> Estimate:
    """Estimate a difference with no bounds, by the means of random halves of the tasks.

    That is Hartigan's interval, which inverts the test in `paired_p`.
    """
    if len(differences) < _FEWEST_TASKS:
        return _tested(differences, None)
    values, random, means = np.array(differences), np.random.default_rng(0), []
    for count in _batches(len(values)):
        chosen = random.integers(2, size=(count, len(values)), dtype=bool)
        chosen = chosen[chosen.any(1)]
        means.append(chosen @ values / chosen.sum(1))
    return _tested(differences, percentiles(np.concatenate(means)[:, None])[0])


def _tested(differences: Sequence[float], interval: Interval | None) -> Estimate:
    """Return the mean, the interval and the p-value of paired differences.

    The interval is adjusted to hold zero just when the test is not significant, so that the two
    never disagree.
    """
    mean, p = fmean(differences), paired_p(differences)
    if interval:
        low, high = min(interval[0], mean), max(interval[1], mean)
        if p > LEVEL:
            interval = min(low, 0.0), max(high, 0.0)
        else:
            interval = (max(low, _JUST), high) if mean > 0 else (low, min(high, -_JUST))
    return {"mean": mean, "interval": interval, "p": p}


def paired_p(differences: Sequence[float]) -> float:
    """Return the two-sided p-value of a sign-flip test on the tasks' differences.

    That is the chance of so large a sum if each difference could have had either sign. With one
    episode for each task, this is McNemar's exact test.
    """
    values = np.array(differences, float)
    if (largest := np.abs(values).max()) < _JUST:
        return 1.0
    steps = np.rint(values / largest * _STEPS).astype(int)
    steps = steps[steps != 0] // np.gcd.reduce(steps)
    if len(steps) > _MOST_EXACT:
        return 2 * NormalDist().cdf(-abs(steps.sum()) / sqrt((steps**2).sum()))
    # The distribution of the positive steps' sum, as a product of Fourier transforms.
    size = np.abs(steps).sum() + 1
    angles, transform = -2j * np.pi * np.fft.rfftfreq(size), 1
    for step, count in zip(*np.unique(np.abs(steps), return_counts=True), strict=True):
        transform = transform * ((1 + np.exp(angles * step)) / 2) ** count
    smaller = min(steps[steps > 0].sum(), -steps[steps < 0].sum())
    return float(np.clip(2 * np.fft.irfft(transform, size)[: smaller + 1].sum(), 0, 1))


def resampled_means(columns: Sequence[Sequence[float]]) -> Any:
    """Return each column's mean in each bootstrap sample of the tasks."""
    values, random = np.array(columns, float).T, np.random.default_rng(0)
    tasks, means = len(values), []
    for count in _batches(tasks):
        drawn = random.integers(tasks, size=(count, tasks)) + tasks * np.arange(count)[:, None]
        times = np.bincount(drawn.ravel(), minlength=count * tasks).reshape(count, tasks)
        means.append(times @ values / tasks)
    return np.concatenate(means)


def percentiles(resamples: Any) -> list[Interval]:
    """Return the central 95% interval of each column of resampled values."""
    low, high = np.quantile(resamples, [LEVEL / 2, 1 - LEVEL / 2], axis=0).tolist()
    return list(zip(low, high, strict=True))


def _batches(tasks: int) -> list[int]:
    """Return how many resamples to draw at a time, so that memory stays bounded."""
    at_once = max(1, _DRAWS_AT_ONCE // tasks)
    return [min(at_once, _RESAMPLES - done) for done in range(0, _RESAMPLES, at_once)]
