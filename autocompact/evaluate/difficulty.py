"""Tasks in bins. Binning on the runs that are compared would show regression to the mean as an
effect, so bins come from labels or from another run."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from autocompact.errors import UserError
from autocompact.runner.folder import read_episodes, read_manifest

# SWE-bench Verified's labels, and then our own.
_ORDER = (
    *("<15 min fix", "15 min - 1 hour", "1-4 hours", ">4 hours", "easy", "medium", "hard"),
    *("always solved", "sometimes solved", "never solved"),
)


def check_other_run(other: Path, compared: Iterable[Path]) -> None:
    other = other.expanduser()
    if other.resolve() in map(Path.resolve, compared):
        raise UserError(f"difficulty must come from a run other than those compared, not {other}")
    read_manifest(other)


def labels_from(other: Path) -> dict[str, str]:
    verdicts = defaultdict(set)
    for episode in read_episodes(other.expanduser(), skim=True):
        if episode.grade:
            verdicts[episode.start.task].add(episode.grade.official)
    return {
        task: f"{'sometimes' if len(seen) > 1 else 'always' if True in seen else 'never'} solved"
        for task, seen in verdicts.items()
    }


def bins(labels: Mapping[str, str], tasks: Iterable[str]) -> dict[str, list[str]]:
    """From easy to hard. There are none if no task has a label."""
    found = defaultdict(list)
    for task in tasks:
        found[labels.get(task) or "unlabelled"].append(task)
    known = [label for label in _ORDER if label in found]
    names = [*known, *sorted(found.keys() - {*known})]
    return {} if names == ["unlabelled"] else {name: found[name] for name in names}
