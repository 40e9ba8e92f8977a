"""Exports a report's tables and plots, for spreadsheets, papers and W&B."""

import csv
import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from autocompact.errors import UserError
from autocompact.report import plots, tables, timing_section
from autocompact.report.comparison import arm_label
from autocompact.report.html import Report
from autocompact.utils.files import write_atomically
from autocompact.utils.results import write_result

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_MARKUP = re.compile(r"[\\`*\[\]<>|&~]|(?<![^\W_])_|_(?![^\W_])")
_PLOT_WIDTH = 420
_HEADING_BYTES = 20  # All our tables of one format start with the same 20 bytes.


def export_report(report: Report) -> Iterator[Path]:
    """Write the CSV, the Markdown table and the plots beside the page, and yield their paths."""
    arms = report.comparison.arms or {
        arm_label(name, arm, False): summary
        for name, results in report.others.items()
        for arm, summary in results.arms.items()
    }
    for suffix, text in {".csv": as_csv(arms), ".md": as_markdown(tables.arms_table(arms))}.items():
        if arms:
            path, content = report.path.with_suffix(suffix), text.encode(errors="replace")
            if path.exists() and not path.read_bytes().startswith(content[:_HEADING_BYTES]):
                raise UserError(f"{path} is not a report's table, and would be overwritten")
            write_result(path, content)
            yield path
    drawn = plots.budget_curves(report.comparison) | plots.firing_plots(report.comparison)
    for name, results in report.others.items():
        drawn |= {f"{name}.{key}": plot for key, plot in plots.training_curves(results).items()}
    for name, results in report.compared.items():
        if measured := results.details.get("timing"):
            drawn |= {f"{name}.{key}": plot for key, plot in timing_section.plots(measured).items()}
    if drawn:
        import vl_convert

        (folder := report.path.with_suffix(".plots")).mkdir(exist_ok=True)
        for name, plot in drawn.items():
            svg = vl_convert.vegalite_to_svg(plot | {"width": _PLOT_WIDTH})
            write_atomically(folder / f"{name.replace('/', '.')}.svg", svg.encode())
        yield folder


def flat(found: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten an arm's summary into pairs of a dotted name and a plain value.

    An interval becomes its two ends, and a list becomes its length.
    """
    for key, value in found.items():
        if key == "budgets":
            for at in value:
                rest = {name: figure for name, figure in at.items() if name != "usd"}
                yield from flat(rest, f"budget_{at['usd']:g}.")
        elif key.endswith("_interval"):
            name = prefix + key.removesuffix("_interval")
            yield from zip((f"{name}_low", f"{name}_high"), value, strict=True)
        elif isinstance(value, Mapping):
            yield from flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, len(value) if isinstance(value, list) else value


def arm_rows(arms: Mapping[str, Any]) -> list[list[Any]]:
    """Return a row of headings, and then one row of flattened figures for each arm."""
    rows = [{"arm": name, **dict(flat(arm))} for name, arm in arms.items()]
    headings = list(dict.fromkeys(key for row in rows for key in row))
    return [headings, *([row.get(key) for key in headings] for row in rows)]


def as_csv(arms: Mapping[str, Any]) -> str:
    """Return the arms' figures as CSV.

    Text that a spreadsheet would take for a formula gets an apostrophe in front.
    """
    text = io.StringIO()
    csv.writer(text).writerows(
        [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row]
        for row in arm_rows(arms)
    )
    return text.getvalue()


def as_markdown(table: tables.Table) -> str:
    """Return a table as Markdown, with any markup in its cells escaped."""
    headings, *rows = ([_MARKUP.sub(r"\\\g<0>", " ".join(c.split())) for c in row] for row in table)
    rule = ["---", *["--:"] * (len(headings) - 1)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (headings, rule, *rows))
