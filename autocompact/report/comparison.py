"""Puts the arms of one or more evaluations side by side."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autocompact.analysis.figures import Arm
from autocompact.analysis.summary import differences, rate
from autocompact.analysis.task_list import bins, check_other_run, labels_from
from autocompact.report.results import Results
from autocompact.report.settings import Settings, describe


@dataclass(frozen=True)
class Comparison:
    """The arms of some evaluations, by their labels, and the differences between them."""

    measured: dict[str, Arm]
    arms: dict[str, dict[str, Any]]  # Each arm's summary.
    differences: list[dict[str, Any]]
    difficulty: dict[str, Any]  # `by` says where the `bins` come from.
    settings: dict[str, Settings]


def arm_label(run: str, arm: str, alone: bool) -> str:
    """Return an arm's name in a report. It includes the run's name unless that run is `alone`."""
    return arm if alone else run if arm == "default" else f"{run}/{arm}"


def compare(runs: Mapping[str, Results], difficulty_from: Path | None) -> Comparison:
    """Compare all arms of the runs. `difficulty_from` is a run that labels their tasks."""
    measured, summaries, settings = {}, {}, {}
    for name, results in runs.items():
        for arm in results.arms:
            label = arm_label(name, arm, len(runs) == 1)
            measured[label], summaries[label] = results.measured[arm], results.arms[arm]
            settings[label] = describe(results.configs[arm], results.identities.get(arm, {}))
    found = list(differences(measured))
    difficulty = _difficulty(runs, measured, difficulty_from)
    return Comparison(measured, summaries, found, difficulty, settings)


def _difficulty(
    runs: Mapping[str, Results], arms: Mapping[str, Arm], other: Path | None
) -> dict[str, Any]:
    """Return each arm's solve rate at each level of difficulty, and where the levels come from."""
    listed = {line.instance_id: line for run in runs.values() for line in run.task_list}
    named = [run.config.evaluation.difficulty_from for run in runs.values()]
    if other:
        check_other_run(other, [run.folder for run in runs.values()])
        labels = labels_from(other)
    elif len(named) == 1 and named[0]:  # With several runs, the named run could be one of them.
        other, labels = Path(named[0]), {task: line.elsewhere for task, line in listed.items()}
    else:
        labels = {task: line.difficulty for task, line in listed.items()}
    solved, rows = {name: arm.solved() for name, arm in arms.items()}, {}
    for label, tasks in bins(labels, listed).items():
        shares = {name: {t: by[t] for t in tasks if t in by} for name, by in solved.items()}
        rates = {name: rate("solved", arms[name], found) for name, found in shares.items() if found}
        rows[label] = {"tasks": len(tasks), "arms": rates}
    return {"by": f"the run {other.name}" if other else "the data set's labels", "bins": rows}
