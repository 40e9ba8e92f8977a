"""Presents a timing measurement in words, as a table and as plots.

`analysis.fork_values` computes the figures, and defines their terms.
"""

from typing import Any

from autocompact.report import tables
from autocompact.report.plots import Plot, number, plot

_GROUPS = {
    "by_step": ("steps", "after step {}", "steps taken"),
    "by_length": ("tokens", "from {:,d} tokens", "tokens in the context, from"),
    "by_phase": ("phase", "while {}", "task phase"),
}


def finding(measured: dict[str, Any]) -> str:
    """Return the sentences that compare never compacting, a fixed schedule and the oracle."""
    left_out = ""
    if measured["left_out"]:
        left_out = f" {measured['left_out']} episodes with errors are left out until a rerun."
    if not measured["points"]:
        return f"No episode was forked: none went on after one of timing.after_steps.{left_out}"
    schedule = measured["fixed_schedule"]
    if not isinstance(schedule, str):
        schedule = f"after step {schedule}" if schedule else "never"
    never, fixed, oracle = (f"{measured[key]['mean']:.1%}" for key in ("never", "fixed", "oracle"))
    interval = measured["headroom"]["interval"]
    return (
        f"Never compacting solves {never}, the fixed schedule ({schedule}) {fixed}, and the "
        f"oracle {oracle}. Its headroom is {tables.difference(measured['headroom'])} points"
        f"{'' if interval and interval[0] > 0 else ', so timing shows no gain here'}.{left_out}"
    )


def table(measured: dict[str, Any]) -> tables.Table:
    """Return the table of the value of compacting: overall, and by step, length and phase."""
    rows = {"at all points": measured["value"]} | {
        label.format(row[key]): row
        for group, (key, label, _) in _GROUPS.items()
        for row in measured[group]
    }
    shares = ("helped", "destroyed", "by_chance")
    return [
        ["compacting", "states", "solved, in points", "cost", "helped", "destroyed", "by chance"],
        *(
            [label, str(row["points"]), tables.difference(row["solved"])]
            + [tables.difference(row["cost_usd"], tables.signed_usd)]
            + [tables.number(row[key] and row[key]["mean"], ".1%") for key in shares]
            for label, row in rows.items()
        ),
    ]


def plots(measured: dict[str, Any]) -> dict[str, Plot]:
    """Return the plots of the value of compacting by step, length and phase."""
    y = number("mean", "solved, less going on", axis={"format": "+%", "tickCount": 5})
    layers = [
        {"mark": {"type": "bar", "opacity": 0.6, "tooltip": True}, "encoding": {"y": y}},
        {
            "mark": {"type": "rule", "color": "currentColor"},
            "encoding": {"y": y | {"field": "low"}, "y2": {"field": "high"}},
        },
    ]
    drawn = {}
    for group, (key, _, title) in _GROUPS.items():
        rows = [
            {key: row[key], "mean": row["solved"]["mean"]}
            | dict(zip(("low", "high"), row["solved"]["interval"] or (None, None), strict=True))
            for row in measured[group]
        ]
        x = {"field": key, "sort": None, "title": title, "axis": {"labelAngle": 0}}
        heading = f"The value of compacting, {group.replace('_', ' ')}"
        drawn[f"timing_{group}"] = plot(heading, rows, encoding={"x": x}, layer=layers)
    return drawn if measured["points"] else {}
