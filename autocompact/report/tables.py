"""Formats figures as text, and builds tables of them. A table is a list of rows, headings first."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, get_args

from autocompact.analysis.summary import READINGS
from autocompact.episode import ProbeVerdict, Reason

if TYPE_CHECKING:
    from autocompact.report.comparison import Comparison

type Summary = Mapping[str, Any]
type Cell = Callable[[Summary], str]
type Table = list[list[str]]
MISSING = "-"


def number(value: float | None, form: str) -> str:
    """Format a number, or return a dash for None."""
    return MISSING if value is None else format(value, form)


def usd(value: float | None, sign: str = "") -> str:
    """Format a cost in dollars, with at least three significant digits and no exponent."""
    if value is None:
        return MISSING
    digits = next((n for n in range(2, 9) if abs(value) >= 10 ** (2 - n)), 9) if value else 2
    return f"{'-' if value < 0 else sign}${abs(value):,.{digits}f}"


def budget(value: float) -> str:
    """Format a budget or a price in dollars, with two decimals or as many more as it has."""
    whole, _, cents = f"{value:.9f}".rstrip("0").partition(".")
    return f"${whole}.{cents:0<2}"


def rate(found: Summary, key: str) -> str:
    """Format the rate under `key` as a percentage, with its interval."""
    if found.get(key) is None:
        return MISSING
    low, high = found[f"{key}_interval"]
    return f"{found[key]:.1%} ({100 * low:.1f} to {100 * high:.1f})"


def ungraded(arm: Summary) -> int:
    """Return the number of an arm's planned episodes that have no grade."""
    return int(arm["errors"] + arm["not_run"])


def solved(arm: Summary) -> str:
    """Format an arm's solve rate, or its lower and upper bounds while grades are missing."""
    if not ungraded(arm):
        return rate(arm, "solved")
    return (
        f"{arm['solved']:.1%} to {arm['solved_at_most']:.1%} ({ungraded(arm):,d} without a grade)"
    )


def points(value: float) -> str:
    """Format a difference of rates in percentage points, with its sign."""
    return f"{100 * value:+.1f}"


def difference(found: Summary | None, spell: Callable[[float], str] = points) -> str:
    """Format an estimated difference and its interval, using `spell` for each number."""
    if not found:
        return MISSING
    interval = f" ({' to '.join(map(spell, found['interval']))})" if found["interval"] else ""
    return spell(found["mean"]) + interval


def signed_usd(value: float) -> str:
    """Format a difference of costs in dollars, with its sign."""
    return usd(value, "+")


def _plain(key: str, form: str) -> Cell:
    """Return a column that shows the number under `key`."""
    return lambda found: number(found.get(key), form)


def _count(key: str) -> Cell:
    """Return a column that shows the length of the list under `key`, if it is not empty."""
    return lambda found: number(len(found.get(key) or ()) or None, ",d")


def _table(arms: Mapping[str, Summary], columns: Mapping[str, Cell]) -> Table:
    """Return a table with a row for each arm, without the columns that no arm has a figure for."""
    cells = {heading: [cell(arm) for arm in arms.values()] for heading, cell in columns.items()}
    shown = {heading: column for heading, column in cells.items() if set(column) != {MISSING}}
    return [["arm", *shown], *map(list, zip(arms, *shown.values(), strict=True))]


def arms_table(arms: Mapping[str, Summary]) -> Table:
    """Return the main table: each arm's solve rates, errors, cost and length."""
    return _table(
        arms,
        {
            "solved (95% interval)": solved,
            "official harness": lambda arm: rate(arm, "solved_harness"),
            "stricter verdict": lambda arm: (
                "at least " * bool(ungraded(arm)) + number(arm["solved_strict"], ".1%")
            ),
            "exact match": _plain("exact_match", ".1%"),
            "F1": _plain("f1", ".1%"),
            "headroom won": lambda arm: rate(arm, "headroom_won"),
            "of the reference": _plain("share_of_reference", ".1%"),
            "episodes": _plain("episodes", ",d"),
            "errors": _plain("errors", ",d"),
            "gold fails": lambda arm: (
                MISSING if (ids := arm["gold_fails"]) is None else f"{len(ids)}"
            ),
            "empty passes": _count("empty_passes"),
            "refused": _count("refused"),
            "timed out": _count("timed_out"),
            "cost": lambda arm: usd(arm["cost_usd"] or None),
            "billed": lambda arm: usd(arm.get("billed_usd") or None),
            "compacted": _plain("compacted", ".1%"),
            "steps": _plain("steps", ".1f"),
            "peak tokens": _plain("peak_tokens", ",.0f"),
        },
    )


def cost_table(arms: Mapping[str, Summary]) -> Table:
    """Return the table of each arm's tokens, cache hits and time."""
    return _table(
        arms,
        {
            "fresh input": _plain("fresh_tokens", ",.0f"),
            "cached input": _plain("cached_tokens", ",.0f"),
            "output": _plain("output_tokens", ",.0f"),
            "cache hits": _plain("cache_hits", ".1%"),
            "endpoint's hits": _plain("billed_cache_hits", ".1%"),
            "dependency": _plain("dependency", ",.0f"),
            "seconds": _plain("seconds", ",.1f"),
            "median seconds": _plain("median_seconds", ",.1f"),
        },
    )


def endings_table(arms: Mapping[str, Summary]) -> Table:
    """Return the table of how many of each arm's episodes ended for each reason."""
    endings = {name: arm["endings"] for name, arm in arms.items()}
    return _table(endings, {reason: _plain(reason, ",d") for reason in get_args(Reason)})


def behaviour_table(arms: Mapping[str, Summary]) -> Table:
    """Return the table of when each arm compacts, and what its summaries hold."""
    return _table(
        {name: arm["behaviour"] for name, arm in arms.items()},
        {
            "firings": _plain("firings", ",d"),
            "proactive": _plain("proactive", ".1%"),
            "forced": _plain("forced", ".1%"),
            "median length": _plain("median_tokens", ",.0f"),
            "near the limit": _plain("near_limit", ".1%"),
            "compression": _plain("compression_ratio", ".1f"),
            "repeated work": _plain("repeated_work", ".1%"),
            "keeps state": _plain("keeps_state", ".1%"),
            "names next action": _plain("names_next", ".1%"),
        },
    )


def probes_table(arms: Mapping[str, Summary]) -> Table:
    """Return the table of a rubric's verdicts, for the arms that ask one whether to compact."""
    probing = {name: arm["behaviour"] for name, arm in arms.items() if "probes" in arm["behaviour"]}
    columns = {verdict: _plain(verdict, ".1%") for verdict in get_args(ProbeVerdict)}
    shares = {name: {"probes": arm["probes"], **arm["verdicts"]} for name, arm in probing.items()}
    return _table(shares, {"probes": _plain("probes", ",d"), **columns})


def budget_table(arms: Mapping[str, Summary]) -> Table:
    """Return the table of each arm's solve rates and cost at each budget."""
    rows = [
        [name, budget(at["usd"]), *(rate(at, key) for key in READINGS), usd(at["cost_usd"])]
        for name, arm in arms.items()
        for at in arm["budgets"]
    ]
    return [["arm", "budget", "submitted within it", "work tree at the stop", "cost"], *rows]


def differences_table(pairs: Sequence[Summary]) -> Table:
    """Return the table of the differences in solve rate and cost between pairs of arms."""
    rows = [
        [
            f"{pair['arm']} - {pair['against']}",
            f"{pair['tasks']:,d}",
            difference(pair["solved"]),
            difference(pair["cost_usd"], signed_usd),
        ]
        for pair in pairs
    ]
    return [["arms", "tasks", "solved, in points (95% interval)", "cost (95% interval)"], *rows]


def budget_differences_table(pairs: Sequence[Summary]) -> Table:
    """Return the table of the differences in solve rate between pairs of arms, at each budget."""
    rows = [
        [f"{p['arm']} - {p['against']}", budget(at["usd"]), *(difference(at[r]) for r in READINGS)]
        for p in pairs
        for at in p["budgets"]
    ]
    return [["arms", "budget", "submitted within it", "work tree at the stop"], *rows]


def difficulty_table(comparison: Comparison) -> Table:
    """Return the table of each arm's solve rate at each level of difficulty."""
    bins = comparison.difficulty["bins"]
    headings = [f"{label} ({found['tasks']})" for label, found in bins.items()]
    rows = [
        [name, *(rate(found["arms"].get(name, {}), "solved") for found in bins.values())]
        for name in comparison.arms
    ]
    return [["arm", *headings], *rows]
