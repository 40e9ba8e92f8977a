"""The timing measurement, which finds what it is worth to compact at a given step.

A trunk is an episode that may not choose to compact. At each step in `timing.after_steps`, called a
point, it is forked in two ways: one compacts there, and the other goes on. Each way is continued
several times.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import takewhile
from operator import is_not
from pathlib import Path
from typing import BinaryIO

import msgspec

from autocompact.analysis.behaviour import moments
from autocompact.analysis.fork_values import TIMING, Branches, Measurement, Point, Trunk
from autocompact.annotation.select import Kept, as_example, reply_fault
from autocompact.config import Config
from autocompact.episode import FORMAT_VERSION, Episode
from autocompact.jobs.episodes import Attempts
from autocompact.jobs.recipe import FORKS, trunk_settings
from autocompact.records.cost import Meter
from autocompact.records.examples import IN_RUN, Example
from autocompact.records.folder import episode_id, journal_path
from autocompact.records.forks import choices
from autocompact.records.journal import read_episode
from autocompact.records.segments import split_exchanges
from autocompact.rollout.runner import Attempt, Origin
from autocompact.tasks.task import Task
from autocompact.utils.files import write_json
from autocompact.utils.hashing import derive_seed
from autocompact.utils.results import results_folder

TRUNK, _WAYS = "trunk", ("compact", "go_on")
type Ways = list[list[Attempt]]  # A point's continuations, for each of `_WAYS`.


def measure_timing(config: Config, tasks: Sequence[Task]) -> None:
    """Run the trunks' forks, and write their results and the SFT examples that they give."""
    run = Path(config.out)
    held = trunk_settings(config)
    planned = _trunks(config, tasks)
    Attempts(
        "forks", held, [a for _, points in planned for p in points for way in p for a in way]
    ).run()
    trunks = []
    with (
        results_folder(run / FORKS / "data") as data,
        (data / Path(IN_RUN).name).open("wb") as file,
    ):
        for episode, points in _trunks(config, tasks):
            found = [_point(held, episode, ways, file) for ways in points]
            if episode.grade and all(found):
                trunks.append(
                    Trunk(episode.start.task, episode.grade.official, [*filter(None, found)])
                )
    left_out = len(tasks) * config.repeats - len(trunks)
    write_json(run / TIMING, Measurement(FORMAT_VERSION, trunks, left_out))


def _trunks(config: Config, tasks: Sequence[Task]) -> Iterator[tuple[Episode, list[Ways]]]:
    """Yield each graded trunk, with the forks at each of its points."""
    for task, repeat in ((task, repeat) for repeat in range(config.repeats) for task in tasks):
        path = journal_path(Path(config.out, FORKS), episode_id(TRUNK, task.id, repeat))
        if (episode := read_episode(path, skim=True)) and episode.grade:
            chosen = [
                calls for calls, steps in choices(episode) if steps in config.timing.after_steps
            ]
            yield episode, [_ways(config, task, episode, path, calls) for calls in chosen]


def _ways(config: Config, task: Task, trunk: Episode, path: Path, calls: int) -> Ways:
    """Return the attempts of both ways, for the point after `calls` model calls of a trunk."""
    name = f"{task.id}.{trunk.start.member}.{calls + 1}"
    return [
        [
            Attempt(way, name, task, n, derive_seed(trunk.start.seed, way, calls, n), origin)
            for n in range(config.timing.continuations)
        ]
        for way, origin in zip(_WAYS, (Origin(path, calls, True), Origin(path, calls)), strict=True)
    ]


def _point(config: Config, trunk: Episode, ways: Ways, examples: BinaryIO) -> Point | None:
    """Return a point's results, or None if one of its continuations is an error.

    If one way is clearly better, an example of it is written to `examples`.
    """
    stored = [[read_episode(journal_path(Path(config.out), a.id)) for a in way] for way in ways]
    forks = [[episode for episode in way if episode and episode.grade] for way in stored]
    if [*map(len, forks)] != [*map(len, ways)]:
        return None
    calls = ways[0][0].origin.calls if ways[0][0].origin else 0
    compact, go_on = (
        Branches([_solved(e) for e in way], [Meter(e, config).total() for e in way])
        for way in forks
    )
    state = dict(choices(trunk))[calls], trunk.exchanges[calls].call.usage.input
    point = Point(*state, moments(trunk.exchanges[:calls])[-1].phase, compact, go_on)
    if point.is_clear:
        winner = next(filter(_solved, forks[point.gain() < 0]))
        examples.writelines(msgspec.json.encode(e) + b"\n" for e in _examples(winner, calls))
    return point


def _solved(episode: Episode) -> bool:
    return bool(episode.grade and episode.grade.official)


def _examples(fork: Episode, calls: int) -> Iterator[Example]:
    """Yield an example that trains only the reply at the point: `compact()`, or the action."""
    for choice in fork.exchanges[calls : calls + 1]:
        if choice.call.purpose == "action" and not reply_fault(choice):
            whole = next(s for s in split_exchanges(fork) if any(e is choice for e in s))
            segment = [*takewhile(partial(is_not, choice), whole), choice]
            yield as_example(fork, Kept(f"{fork.start.id}#0", segment, [choice]))
