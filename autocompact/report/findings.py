"""States a run's results in sentences."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from autocompact.report import tables, timing_section
from autocompact.report.comparison import Comparison
from autocompact.report.plots import READING_TITLES
from autocompact.report.results import PUBLISHED_COMPACTION_RATE, Results
from autocompact.report.settings import differing, in_common

_MANY_MALFORMED = 0.2
# The lists in an arm's summary that a reader must see, each with its heading.
_NAMED = {
    "gold_fails": "Tasks that even the gold patch fails here",
    "empty_passes": "Tasks whose tests pass before any change, so that any patch solves them",
    "refused": "Episodes that the official verdict passes and the reward refuses",
    "timed_out": "Episodes whose tests timed out; a higher limits.test_seconds grades them again",
}


def named(arms: Mapping[str, Mapping[str, Any]]) -> dict[str, list[str]]:
    """Return the tasks and episodes that need a look, in lists under their headings."""
    lists = {
        heading: [*dict.fromkeys(name for arm in arms.values() for name in arm[key] or ())]
        for key, heading in _NAMED.items()
    }
    return {heading: names for heading, names in lists.items() if names}


def findings(comparison: Comparison) -> list[str]:
    """Return the sentences on a comparison: what was run, what came of it, and any cautions."""
    return [*setting(comparison), *answer(comparison), *cautions(comparison)]


def setting(comparison: Comparison) -> Iterator[str]:
    """Yield sentences on what was run, and on the settings in which the arms differ."""
    if shared := [*in_common(comparison.settings)]:
        yield f"{'All arms have' if comparison.differences else 'The run has'} {', '.join(shared)}."
    if unlike := differing(comparison.settings):
        yield f"The arms differ in {', '.join(unlike)}."


def answer(comparison: Comparison) -> Iterator[str]:
    """Yield sentences on how the best arm does, and on how it compares with the next best."""
    if not (arms := comparison.arms):
        return
    pair = next(iter(comparison.differences), None)
    arm = arms[best := pair["arm"] if pair else max(arms, key=lambda name: arms[name]["solved"])]
    if missing := tables.ungraded(arm):
        yield (
            f"{best} is incomplete, so it has no solve rate yet: {missing:,d} episodes have no "
            f"grade. It will lie between {arm['solved']:.1%} and {arm['solved_at_most']:.1%}."
        )
    else:
        cost = f", for {tables.usd(arm['cost_usd'])} an episode" if arm["cost_usd"] else ""
        yield f"{best} solves {tables.rate(arm, 'solved')} of {arm['tasks']:,d} tasks{cost}."
    if pair:
        yield from _against(pair, comparison)


def _against(pair: dict[str, Any], comparison: Comparison) -> Iterator[str]:
    """Yield sentences that compare a pair of arms."""
    names = pair["arm"], pair["against"]
    unlike = differing({name: comparison.settings[name] for name in names})
    # Two models may have their own prices. But if one model has two prices, a difference in cost
    # reflects only the price lists.
    costs_compare = "prices" not in unlike or "policy.model" in unlike
    gain, spent = tables.difference(pair["solved"]), pair["cost_usd"]["mean"]
    cost = f" and {tables.signed_usd(spent)}" if spent and costs_compare else ""
    is_part = any(pair["tasks"] < comparison.arms[name]["tasks"] for name in names)
    where = f", on the {pair['tasks']:,d} tasks that both have graded" if is_part else ""
    yield f"Against {pair['against']}, the next best, that is {gain} points{cost}{where}."
    if not _side(pair["solved"]):
        yield "The difference in solve rate may be chance."
    if len(causes := unlike.keys() - {"prices"}) > 1:
        yield f"These two differ in {len(causes)} settings, so no one of them can be credited."
    if not costs_compare:
        yield "Their prices differ, so their costs and budgets do not compare."
        return
    for reading, title in READING_TITLES.items():
        if sides := Counter(_side(at[reading]) for at in pair["budgets"]):
            yield (
                f"For the same money, by “{title.lower()}”, it is ahead at {sides[1]} of "
                f"{sides.total()} budgets, behind at {sides[-1]}, and within chance at {sides[0]}."
            )


def _side(found: dict[str, Any] | None) -> int:
    """Return 1 if an estimate's interval lies above zero, -1 if it lies below, and otherwise 0."""
    low, high = (found and found["interval"]) or (0, 0)
    return int(low > 0) - int(high < 0)


def cautions(comparison: Comparison) -> Iterator[str]:
    """Yield a sentence on each thing that could make an arm's figures misleading."""
    for name, arm in comparison.arms.items():
        if arm["errors"] or arm["not_run"]:
            yield (
                f"{name}: {arm['errors']} errors and {arm['not_run']} unfinished episodes have no "
                "grade, so its rates are lower bounds. The same command finishes them."
            )
        if (arm["malformed"] or 0) >= _MANY_MALFORMED:
            submitted = arm["endings"].get("submitted", 0) / sum(arm["endings"].values())
            yield (
                f"{name}: {arm['malformed']:.0%} of its steps are malformed calls, and it submits "
                f"in {submitted:.0%} of its episodes."
            )
        if ungraded := sum(at["ungraded"] for at in arm["budgets"]):
            yield f"{name}: {ungraded} budget stops count as unsolved until a rerun grades them."
        if arm.get("harness_errors") or arm.get("harness_disagrees"):
            yield (
                f"{name}: the official harness failed on {arm['harness_errors']} episodes, and its "
                f"verdict differs from ours on {len(arm['harness_disagrees'])}."
            )
        if arm["behaviour"].get("one_sided"):
            share = arm["behaviour"]["verdicts"]["compress"]
            yield (
                f"{name}: its rubric nearly always comes to the same: {share:.0%} of the probes "
                "led to a summary."
            )
        if arm["behaviour"]["tracks_threshold"]:
            yield (
                f"{name}: its compactions merely track a threshold. They come at the limit, or "
                f"all near one length (median {arm['behaviour']['median_tokens']:,.0f} tokens)."
            )


def prices(comparison: Comparison) -> Iterator[str]:
    """Yield a sentence on each set of token prices that the arms use."""
    users = defaultdict(list)
    for name, arm in comparison.measured.items():
        if (paid := arm.prices).are_set:
            fresh, cached, output = map(tables.budget, (paid.input, paid.cached_rate, paid.output))
            source = f" ({paid.source}; {paid.date})" if paid.source else ""
            users[f"{fresh} fresh, {cached} cached and {output} as output{source}"].append(name)
    for text, names in users.items():
        whose = f"For {', '.join(names)}, a" if len(names) < len(comparison.arms) else "A"
        yield f"{whose} million tokens cost {text}."


def headlines(results: Results) -> list[str]:
    """Return the main results of a collection, training, optimization or timing measurement."""
    lines = [results.alarm] if results.alarm else []
    if measured := results.details.get("timing"):
        lines.append(timing_section.finding(measured))
    if card := results.details.get("data"):
        kinds = ", ".join(f"{kind} {count}" for kind, count in card["kinds"].items())
        lines.append(
            f"{card['examples']} examples ({kinds}); {sum(card['dropped_examples'].values())} "
            f"dropped. The judge corrected {card['intervention_rate'] or 0:.1%} of the proposals, "
            f"for ${card['spend']['usd']:.2f}."
        )
    if examples := results.details.get("examples"):
        lines.append(
            f"{examples['training']} examples for training and {examples['validation']} for "
            f"validation; {len(examples['too_long'])} left out as too long."
        )
    if results.metrics and "validation_loss" in results.metrics[-1]:
        before = results.metrics[0].get("validation_loss_before")
        after = results.metrics[-1]["validation_loss"]
        lines.append(f"Validation loss: {after:.4g}, from {tables.number(before, '.4g')}.")
    if tuned := results.details.get("optimization"):
        lines.append(
            f"Compression broke {tuned['broken_by_compression']} tasks. The optimizer studied "
            f"{len(tuned['ut']['tasks'])} failures for ut.yaml, and {len(tuned['utco']['tasks'])} "
            f"successes for utco.yaml, for {tables.usd(tuned['usd'])}."
        )
    if (check := results.details.get("check")) and check["compacted"] is not None:
        lines.append(
            f"It compacts in {check['compacted']:.1%} of {check['episodes'] - check['errors']} "
            f"held-out episodes (published: {PUBLISHED_COMPACTION_RATE:.1%})."
        )
    return lines
