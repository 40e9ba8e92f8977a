"""Writes report.html, a single page that needs no network."""

import os
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2

from autocompact.report import findings, plots, settings, tables, timing_section
from autocompact.report.comparison import arm_label, compare
from autocompact.report.episode_store import EpisodeStore
from autocompact.report.results import Results, read_results
from autocompact.utils.cache import built
from autocompact.utils.files import write_atomically


class Report:
    """The report on some runs.

    The runs that are evaluations are compared with each other. Every other run, and each stage of a
    run, has a section of its own.
    """

    def __init__(self, runs: Sequence[Path], path: Path, difficulty_from: Path | None = None):
        self.path, self._store = path, EpisodeStore(path)
        self.runs: list[Results] = []
        self.compared: dict[str, Results] = {}
        self.others: dict[str, Results] = {}
        folders = list(dict.fromkeys(run.resolve() for run in runs))
        common = os.path.commonpath([folder.parent for folder in folders])
        for folder in folders:
            self.runs.append(results := read_results(folder, self._store.add))
            group = self.compared if results.job == "evaluate" else self.others
            group[name := str(folder.relative_to(common))] = results
            for stage in (stage for stage in results.stages if stage not in folders):
                label = f"{name}/{stage.name}" if folders[1:] else stage.name
                self.others[label] = read_results(stage, self._store.add)
        self.title = ", ".join(str(folder.relative_to(common)) for folder in folders)
        self.comparison = compare(self.compared, difficulty_from)

    def write(self) -> None:
        """Write the page, and delete the episode files that it does not use."""
        loader = jinja2.FileSystemLoader(Path(__file__).parent / "page")
        pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
        pages.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
        text = pages.get_template("report.html.jinja").render(
            report=self,
            comparison=self.comparison,
            store=self._store,
            episodes=list(self._episodes()),
            vega=_vega(),
            tables=tables,
            settings=settings,
            plots=plots,
            findings=findings,
            timing=timing_section,
        )
        write_atomically(self.path, text.encode(errors="replace"))
        self._store.remove_unused()

    def _episodes(self) -> Iterator[dict[str, Any]]:
        for group, alone in ((self.compared, len(self.compared) == 1), (self.others, False)):
            for name, results in group.items():
                labels = {arm: arm_label(name, arm, alone) for arm in results.arms}
                yield from self._store.index(results, labels)


def _vega() -> str:
    """Return the plotting library as one script, which is cached because bundling takes seconds."""

    def bundle(folder: Path) -> None:
        import vl_convert

        folder.mkdir()
        (folder / "vega.js").write_bytes(vl_convert.javascript_bundle().encode())  # type: ignore[call-arg]

    return (built("plots", version("vl-convert-python"), bundle) / "vega.js").read_bytes().decode()
