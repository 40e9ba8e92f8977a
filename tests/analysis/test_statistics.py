"""Intervals and tests, against SciPy's and by simulation."""

from functools import cache
from math import sqrt

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import stats

from autocompact.analysis.intervals import cost_difference, paired_p, rate_difference, rate_interval

SIZES, RUNS = [10, 20, 50, 500], 2000
ERROR = 3 * sqrt(0.05 * 0.95 / RUNS)  # Of the simulation.


@cache
def estimate(differences):
    return rate_difference(differences)


def simulate(tasks, repeats, gain):
    """Each run's differences by task. Tasks differ in difficulty, and one arm gains that share."""
    draw = np.random.default_rng(tasks + repeats)
    ease = draw.beta(0.6, 0.9, size=(RUNS, tasks))
    wins = draw.binomial(repeats, ease + gain * (1 - ease)) - draw.binomial(repeats, ease)
    return [tuple(sorted(run)) for run in (wins / repeats).tolist()]


def is_called_real(found):
    low, high = found["interval"]
    return low > 0 or high < 0


def mcnemar(differences):
    won, lost = differences.count(1), differences.count(-1)
    return stats.binom.cdf(min(won, lost), won + lost, 0.5) * 2


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("tasks", SIZES)
def test_no_difference_is_called_real_at_most_one_time_in_twenty(tasks, repeats):
    called = np.mean([is_called_real(estimate(run)) for run in simulate(tasks, repeats, 0)])
    print(f"{called:.3f}")
    assert called <= 0.05 + ERROR


@pytest.mark.parametrize("tasks", SIZES)
def test_a_real_difference_is_found_as_often_as_by_the_exact_test(tasks):
    gain = 2.5 / sqrt(tasks)
    runs = simulate(tasks, 1, gain)
    ours = [is_called_real(estimate(run)) for run in runs]
    covered = np.mean(
        [low <= 0.6 * gain <= high for low, high in (estimate(r)["interval"] for r in runs)]
    )
    print(f"{np.mean(ours):.3f} {covered:.3f}")
    assert ours == [mcnemar(run) <= 0.05 for run in runs] and np.mean(ours) > 0.2
    assert covered >= 0.95 - ERROR


@pytest.mark.parametrize("tasks", [10, 50])
def test_equal_costs_are_called_different_at_most_one_time_in_twenty(tasks):
    costs = np.random.default_rng(0).lognormal(0, 1, size=(400, 2, tasks))
    called = [is_called_real(cost_difference((one - other).tolist())) for one, other in costs]
    assert np.mean(called) <= 0.05 + 3 * sqrt(0.05 * 0.95 / 400)


def test_four_wins_in_twenty_may_be_chance():
    found = rate_difference([1] * 4 + [0] * 16)
    assert (found["p"], is_called_real(found)) == (pytest.approx(0.125), False)


@given(st.lists(st.integers(-3, 3), min_size=2, max_size=10))
def test_the_paired_test_is_scipy_s_exact_one(wins):
    theirs = stats.permutation_test([wins], np.sum, permutation_type="samples").pvalue
    assert paired_p([win / 3 for win in wins]) == pytest.approx(theirs)


def test_the_paired_test_on_very_many_tasks():
    differences = [1] * 1560 + [-1] * 1440
    assert paired_p(differences) == pytest.approx(mcnemar(differences), rel=0.06)


@given(st.integers(1, 500), st.floats(0, 1), st.integers(1, 3))
def test_with_repeats_that_agree_the_interval_is_wilson_s_over_tasks(tasks, share, repeats):
    solved = round(share * tasks)
    wilson = stats.binomtest(solved, tasks).proportion_ci(method="wilsoncc")
    shares = [1] * solved + [0] * (tasks - solved)
    assert rate_interval(shares, tasks * repeats) == pytest.approx(tuple(wilson), abs=1e-9)


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("tasks", SIZES)
@pytest.mark.parametrize("rate", [0.05, 0.3])
def test_the_interval_covers_the_true_rate_when_tasks_differ(tasks, repeats, rate):
    draw = np.random.default_rng(1)
    runs = draw.binomial(repeats, draw.beta(rate, 1 - rate, size=(RUNS, tasks))) / repeats
    intervals = [rate_interval(shares, tasks * repeats) for shares in runs.tolist()]
    assert np.mean([low <= rate <= high for low, high in intervals]) >= 0.95 - ERROR
