"""The agent loop: a turn's own time, whole episodes, and many episodes at once."""

from collections.abc import Iterator, Sequence

from benchmarks import Line, crowd, episodes, turns

CASES = [*turns.LENGTHS, *episodes.PROJECTS, *crowd.BACKENDS]


def measure(cases: Sequence[str]) -> Iterator[Line]:
    yield from (turns.measure(case) for case in cases if case in turns.LENGTHS)
    if wanted := [case for case in cases if case in episodes.PROJECTS]:
        yield from episodes.measure(wanted)
    yield from (crowd.measure(case) for case in cases if case in crowd.BACKENDS)
