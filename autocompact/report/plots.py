"""Builds the plots as Vega-Lite specifications, which the page draws and vl-convert exports."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from autocompact.report import tables
from autocompact.report.comparison import Comparison
from autocompact.report.results import Results

type Plot = dict[str, Any]

_INK = {"labelColor": "currentColor", "titleColor": "currentColor", "titleFontWeight": 400}
_LINES = {"gridColor": "#8883", "domainColor": "#888", "tickColor": "#888"}
THEME = {
    "font": "system-ui, sans-serif",
    "view": {"stroke": None},
    "axis": {**_INK, **_LINES, "labelFontSize": 12, "titleFontSize": 12},
    "legend": {**_INK, "labelFontSize": 12, "orient": "bottom", "columns": 3, "title": None},
    "title": {"color": "currentColor", "anchor": "start", "fontSize": 14, "fontWeight": 600},
}
READING_TITLES = {"submitted": "Submitted within the budget", "work_tree": "Work tree at the stop"}
_BINS = 20


def plot(title: str, rows: Sequence[dict[str, Any]], height: int = 230, **rest: Any) -> Plot:
    """Return the specification of a plot of these rows, in the report's theme."""
    return {"title": title, "data": {"values": rows}, "height": height, "config": THEME, **rest}


def number(field: str, title: str | None, **rest: Any) -> dict[str, Any]:
    """Return the encoding of a numeric field."""
    return {"field": field, "type": "quantitative", "title": title, **rest}


def _colours(arms: Sequence[str]) -> dict[str, Any]:
    """Return the encoding that gives each arm the same colour in every plot."""
    scheme = "tableau10" if len(arms) <= 10 else "tableau20"
    return {"field": "arm", "type": "nominal", "scale": {"domain": arms, "scheme": scheme}}


def budget_curves(comparison: Comparison) -> dict[str, Plot]:
    """Return the plots of solve rate against budget, one for each meaning of solved."""
    points = [(name, at) for name, arm in comparison.arms.items() for at in arm["budgets"]]
    if not points:
        return {}
    budgets = sorted({at["usd"] for _, at in points})
    top = min(1.0, 0.02 + max(at["work_tree_interval"][1] for _, at in points))
    ticks = {"values": budgets, "format": "$~f", "labelOverlap": True}
    x = number("usd", "budget for an episode", scale={"type": "log", "nice": False}, axis=ticks)
    y = number("rate", "solved", scale={"domain": [0, top]}, axis={"format": "%", "tickCount": 5})
    tips = [{"field": field} for field in ("arm", "budget", "solved")]
    layers = [
        {
            "mark": {"type": "area", "opacity": 0.1},
            "encoding": {"y": y | {"field": "low"}, "y2": {"field": "high"}},
        },
        {"mark": {"type": "line", "point": True}, "encoding": {"y": y, "tooltip": tips}},
    ]
    colours = _colours([*comparison.arms]) | {"legend": {"symbolOpacity": 1}}
    plots = {}
    for reading, title in READING_TITLES.items():
        rows = [
            {"arm": name, "usd": at["usd"], "rate": at[reading]}
            | dict(zip(("low", "high"), at[f"{reading}_interval"], strict=True))
            | {"budget": tables.budget(at["usd"]), "solved": tables.rate(at, reading)}
            for name, at in points
        ]
        encoding = {"x": x, "color": colours}
        plots[f"budget_{reading}"] = plot(title, rows, encoding=encoding, layer=layers)
    return plots


def firing_plots(comparison: Comparison) -> dict[str, Plot]:
    """Return the plots of the context's length and the task's phase at each compaction.

    They show shares of each arm's compactions, because one arm may compact at every step and
    another only once.
    """
    firings = {
        name: found
        for name, arm in comparison.measured.items()
        if (found := [firing for episode in arm.graded for firing in episode.firings])
    }
    if not firings:
        return {}
    width = max(f.tokens_before for found in firings.values() for f in found) // _BINS + 1
    lengths, phases = [], []
    for name, found in firings.items():
        counts = Counter(firing.tokens_before // width for firing in found)
        lengths += [
            {"arm": name, "tokens": place * width, "share": counts[place] / len(found)}
            for place in range(_BINS + 1)
        ]
        phases += [
            {"arm": name, "phase": phase, "share": count / len(found), "firings": count}
            for phase, count in comparison.arms[name]["behaviour"]["phases"].items()
        ]
    colours = _colours([*comparison.arms]) | {"legend": {"values": [*firings]}}
    share = number("share", "share of the arm's firings", axis={"format": "%", "tickCount": 5})
    tokens = number("tokens", "tokens in the context", axis={"format": "~s", "tickCount": 6})
    phase = {"field": "phase", "sort": None, "title": None, "axis": {"labelAngle": 0}}
    return {
        "firing_length": plot(
            "Context length at each firing",
            lengths,
            mark={"type": "line", "interpolate": "step-after"},
            encoding={"x": tokens, "y": share, "color": colours},
        ),
        "firing_phase": plot(
            "Task phase at each firing",
            phases,
            mark={"type": "bar", "tooltip": True},
            encoding={"x": phase, "xOffset": {"field": "arm", "sort": None}, "y": share}
            | {"color": colours},
        ),
    }


def training_curves(results: Results) -> dict[str, Plot]:
    """Return a plot of each training metric against the update's number."""
    plots = {}
    for key in results.columns:
        known = [update for update in results.metrics if update.get(key) is not None]
        if key != "step" and known:
            plots[key] = plot(
                key.replace("_", " "),
                [{"step": update["step"], "value": update[key]} for update in known],
                height=130,
                mark={"type": "line", "point": len(known) < 30, "tooltip": True},
                encoding={
                    "x": number("step", "update", axis={"tickMinStep": 1, "tickCount": 5}),
                    "y": number("value", None, axis={"tickCount": 4, "format": ".3~g"}),
                },
            )
    return plots
