"""Summarizes each arm and compares arms in pairs, in the form that summary.json has."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from statistics import fmean, median, pstdev
from typing import Any, get_args

import msgspec

from autocompact.analysis.behaviour import Firing, Phase
from autocompact.analysis.figures import Arm, Figures
from autocompact.analysis.intervals import cost_difference, rate_difference, rate_interval
from autocompact.episode import ProbeVerdict

READINGS = ("submitted", "work_tree")  # The two meanings of solved within a budget: see `AtBudget`.
_MEANS = ("cost_usd", "steps", "seconds", "peak_tokens", "dependency", "corrections")
_FEWEST_TO_FLAG = 5
_FEWEST_PROBES, _NEARLY_ALWAYS = 10, 0.9
_ONE_LENGTH = 0.1  # Lengths count as equal if they deviate by under this share of their mean.


def summarize(arm: Arm) -> dict[str, Any]:
    """Return an arm's entry in summary.json.

    Solve rates are over all planned episodes, and the other figures over the graded ones. While
    grades are missing, a solve rate is therefore a lower bound.
    """
    graded, planned = arm.graded, sum(arm.planned.values())
    errors, solved = sum(e.failed for e in arm.episodes), sum(e.official for e in graded)
    return {
        "episodes": len(arm.episodes),
        "errors": errors,
        "not_run": planned - len(graded) - errors,
        "tasks": len(arm.planned),
        **rate("solved", arm, arm.solved()),
        "solved_at_most": (solved + planned - len(graded)) / planned,
        "solved_strict": _overall(arm, arm.shares(lambda e: e.outcome == "resolved")),
        **_scores(arm),
        "gold_fails": arm.gold_fails,
        "empty_passes": arm.empty_passes,
        "refused": [e.id for e in graded if e.official and e.outcome == "unresolved"],
        "timed_out": [episode.id for episode in graded if episode.timed_out],
        **_rescored(arm),
        "compacted": mean(bool(episode.firings) for episode in graded),
        **{name: mean(getattr(episode, name) for episode in graded) for name in _MEANS},
        "median_seconds": median(episode.seconds for episode in graded) if graded else None,
        **_tokens(graded),
        "prices": msgspec.to_builtins(arm.prices),
        "endings": dict(Counter(episode.reason for episode in graded).most_common()),
        "malformed": _share(sum(e.malformed for e in graded), sum(e.steps for e in graded)),
        "budgets": [_at_budget(arm, budget) for budget in arm.budgets],
        "behaviour": _behaviour(graded),
    }


def rate(name: str, arm: Arm, shares: Mapping[str, float]) -> dict[str, Any]:
    """Return a rate under `name` and its interval under `name_interval`, from the tasks' shares."""
    episodes = sum(arm.planned[task] for task in shares)
    interval = rate_interval(list(shares.values()), episodes)
    return {name: _overall(arm, shares), f"{name}_interval": interval}


def mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there are none."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _overall(arm: Arm, shares: Mapping[str, float]) -> float:
    """Return the share of successes among all planned episodes of these tasks."""
    won = sum(round(share * arm.planned[task]) for task, share in shares.items())
    return won / sum(arm.planned[task] for task in shares)


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _scores(arm: Arm) -> dict[str, float]:
    """Return the mean of each score, such as F1. As in the solve rate, an error scores 0."""
    totals: dict[str, float] = defaultdict(float)
    for name, score in (pair for episode in arm.episodes for pair in episode.scores.items()):
        totals[name] += score
    return {name: total / sum(arm.planned.values()) for name, total in totals.items()}


def _rescored(arm: Arm) -> dict[str, Any]:
    """Return the official harness's solve rate, and the episodes on which it disagrees with us."""
    if not arm.rescored:
        return {}
    resolved = [set(report.resolved_ids) for report in arm.rescored]
    differing = [e.id for e in arm.graded if e.official != (e.task in resolved[e.member])]
    return rate("solved_harness", arm, arm.shares(lambda e: e.task in resolved[e.member])) | {
        "harness_errors": sum(len(report.error_ids) for report in arm.rescored),
        "harness_disagrees": differing,
    }


def _tokens(graded: Sequence[Figures]) -> dict[str, Any]:
    usages = [episode.usage for episode in graded]
    found = {
        "fresh_tokens": mean(usage.input - (usage.cached or 0) for usage in usages),
        "cached_tokens": mean(usage.cached for usage in usages),
        "output_tokens": mean(usage.output for usage in usages),
        "cache_hits": _share(sum(u.cached or 0 for u in usages), sum(u.input for u in usages)),
    }
    if reported := [episode for episode in graded if episode.billed_usd is not None]:
        hits = sum(episode.endpoint_cached or 0 for episode in reported)
        found["billed_usd"] = mean(episode.billed_usd for episode in reported)
        found["billed_cache_hits"] = _share(hits, sum(e.usage.input for e in reported))
    return found


def _at_budget(arm: Arm, budget: float) -> dict[str, Any]:
    stops = [episode.budgets[budget] for episode in arm.graded]
    found: dict[str, Any] = {"usd": budget}
    for reading in READINGS:
        found |= rate(reading, arm, arm.solved(budget, reading))
    ungraded = sum(stop.work_tree is None for stop in stops)
    return found | {"cost_usd": mean(stop.cost_usd for stop in stops), "ungraded": ungraded}


def _behaviour(graded: Sequence[Figures]) -> dict[str, Any]:
    firings = [firing for episode in graded for firing in episode.firings]
    phases = Counter(firing.phase for firing in firings)
    ratios = [firing.tokens_before / max(1, firing.tokens_after) for firing in firings]
    repeated = sum(episode.repeated_commands for episode in graded)
    return {
        "proactive": mean(any(f.trigger in ("model", "rubric") for f in e.firings) for e in graded),
        "forced": mean(any(f.trigger == "forced" for f in e.firings) for e in graded),
        "firings": len(firings),
        "triggers": dict(Counter(firing.trigger for firing in firings)),
        "phases": {phase: phases[phase] for phase in get_args(Phase)},
        "median_tokens": median(firing.tokens_before for firing in firings) if firings else None,
        "compression_ratio": median(ratios) if ratios else None,
        "repeated_work": _share(repeated, sum(episode.later_commands for episode in graded)),
        "summary_check": "keyword screen",
        "keeps_state": mean(firing.keeps_state for firing in firings),
        "names_next": mean(firing.names_next for firing in firings),
        "near_limit": mean(firing.near_limit for firing in firings),
        "tracks_threshold": _tracks_threshold([f for f in firings if f.trigger != "rule"]),
        **_probes(Counter(verdict for episode in graded for verdict in episode.verdicts)),
    }


def _probes(verdicts: Counter[ProbeVerdict]) -> dict[str, Any]:
    """Return the share of each verdict among a rubric's probes, which ask whether to compact."""
    if not (total := verdicts.total()):
        return {}
    share = verdicts["compress"] / total
    return {
        "probes": total,
        "verdicts": {verdict: verdicts[verdict] / total for verdict in get_args(ProbeVerdict)},
        "one_sided": total >= _FEWEST_PROBES and max(share, 1 - share) >= _NEARLY_ALWAYS,
    }


def _tracks_threshold(firings: Sequence[Firing]) -> bool:
    """Return whether compactions follow the context's length, and not the state of the task.

    They do if most come near the limit, or if all come at about the same length.
    """
    if len(firings) < _FEWEST_TO_FLAG:
        return False
    lengths = [firing.tokens_before for firing in firings]
    at_limit = fmean(firing.near_limit for firing in firings) > 0.5
    return at_limit or pstdev(lengths) < _ONE_LENGTH * fmean(lengths)


def differences(arms: Mapping[str, Arm]) -> Iterator[dict[str, Any]]:
    """Yield the paired differences between each arm and each worse arm, the best arm first.

    A pair is compared on the tasks for which both have all their grades, so that an infrastructure
    error does not count as a loss.
    """
    ranked = sorted(arms.items(), key=lambda named: _rank(named[1]))
    for (name, arm), (other_name, other) in combinations(ranked, 2):
        if tasks := sorted(arm.whole_tasks & other.whole_tasks):
            yield {"arm": name, "against": other_name, **_compared(arm, other, tasks)}


def _compared(arm: Arm, other: Arm, tasks: Sequence[str]) -> dict[str, Any]:
    """Return the differences in solve rate and cost between two arms, on these tasks."""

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
    """Return a key that sorts arms by falling solve rate, and then by rising cost."""
    solved = [share for task, share in arm.solved().items() if task in arm.whole_tasks]
    return -fmean(solved or [0]), sum(episode.cost_usd for episode in arm.episodes)
