"""report.html: one file that needs no network and runs no script."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from autocompact.files import write_atomically
from autocompact.report.results import LISTED, Results, arms_table, headlines, read_results


def with_stages(run: Path) -> list[Results]:
    results = read_results(run)
    return [results, *(read_results(run / stage) for stage in results.stages)]


def write_report(runs: Sequence[Results], path: Path) -> None:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    page = pages.get_template("report.html.jinja")
    text = page.render(runs=runs, arms_table=arms_table, headlines=headlines, listed=LISTED)
    write_atomically(path, text.encode())
