"""Stores an evaluation's task list in tasks.json, and groups its tasks by difficulty.

The list has every task of the evaluation, whether or not its episodes have run.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from autocompact.episode import FORMAT_VERSION
from autocompact.errors import UserError
from autocompact.records.folder import Listing, read_episodes, read_manifest
from autocompact.tasks.task import Task
from autocompact.utils.files import read_json, write_json

# The labels from easy to hard: first SWE-bench Verified's, and then our own.
_ORDER = (
    *("<15 min fix", "15 min - 1 hour", "1-4 hours", ">4 hours", "easy", "medium", "hard"),
    *("always solved", "sometimes solved", "never solved"),
)


class ListedTask(Struct, omit_defaults=True):
    """One task's entry in the task list."""

    instance_id: str
    difficulty: str = ""  # The data set's label.
    elsewhere: str = ""  # Its label from the run that `evaluation.difficulty_from` names.
    # These two are None until they are graded.
    gold_passes: bool | None = None  # Whether the gold patch passes, by the official verdict.
    empty_passes: bool | None = None  # Whether the required tests pass before any change.


def read_task_list(run: Path) -> list[ListedTask]:
    """Return a run's task list, which is empty if the run has none."""
    path = run / "tasks.json"
    return read_json(path, Listing[ListedTask]).tasks if path.exists() else []


def write_task_list(run: Path, tasks: Sequence[Task], other: str | None) -> None:
    """Write a run's task list, and keep the verdicts that it already holds.

    `other` names a run whose outcomes label the tasks' difficulty.
    """
    known = {
        line.instance_id: (line.gold_passes, line.empty_passes) for line in read_task_list(run)
    }
    labels = labels_from(Path(other)) if other else {}
    lines = [
        ListedTask(t.id, t.difficulty, labels.get(t.id, ""), *known.get(t.id, ())) for t in tasks
    ]
    write_json(run / "tasks.json", Listing(FORMAT_VERSION, lines))


def update_task_list(run: Path, changed: Sequence[ListedTask]) -> None:
    """Replace the entries of the changed tasks in a run's task list."""
    lines = {line.instance_id: line for line in (*read_task_list(run), *changed)}
    write_json(run / "tasks.json", Listing(FORMAT_VERSION, [*lines.values()]))


def check_other_run(other: Path, compared: Iterable[Path]) -> None:
    """Raise `UserError` unless `other` is a run, and not one of those that are compared."""
    other = other.expanduser()
    if other.resolve() in map(Path.resolve, compared):
        raise UserError(f"difficulty must come from a run other than those compared, not {other}")
    read_manifest(other)


def labels_from(other: Path) -> dict[str, str]:
    """Label each task of another run as always, sometimes or never solved there."""
    verdicts = defaultdict(set)
    for episode in read_episodes(other.expanduser(), skim=True):
        if episode.grade:
            verdicts[episode.start.task].add(episode.grade.official)
    return {
        task: f"{'sometimes' if len(seen) > 1 else 'always' if True in seen else 'never'} solved"
        for task, seen in verdicts.items()
    }


def bins(labels: Mapping[str, str], tasks: Iterable[str]) -> dict[str, list[str]]:
    """Group the tasks by their labels, from easy to hard, or return nothing if none has one."""
    found = defaultdict(list)
    for task in tasks:
        found[labels.get(task) or "unlabelled"].append(task)
    known = [label for label in _ORDER if label in found]
    names = [*known, *sorted(found.keys() - {*known})]
    return {} if names == ["unlabelled"] else {name: found[name] for name in names}
