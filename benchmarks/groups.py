"""One GRPO group of random tokens, cut into segments as the agent loop would cut it."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import mean

from autocompact.rl.batch import Batch, Sample
from benchmarks.recorded import Lengths, recorded

_SUMMARY, _RESERVE, _LONGEST = 600, 3000, 4096  # The last bounds a reply, and an observation.


@dataclass(frozen=True)
class Workload:
    window: int = 16384
    prefix: int | None = None  # Unset: the mean of the recorded openings.
    episodes: int = 8
    stretch: int = 1  # Each recorded run is so many times as long: synthetic lengths.
    shrink: int = 1  # Then every length is divided by this.


def make_batch(workload: Workload, vocabulary: int) -> Batch:
    draw, runs, rows = random.Random(0), recorded(), []

    def tokens(count: int) -> list[int]:
        return draw.choices(range(vocabulary), k=max(1, round(count / workload.shrink)))

    prefix = workload.prefix or round(mean(run.opening for run in runs))
    opening = tokens(prefix)
    for member, run in enumerate(draw.sample(runs, workload.episodes)):
        for pieces in _segments(run, prefix, workload):
            ids, mask = [*opening], [0] * len(opening)
            for count, trained in pieces:
                ids += tokens(count)
                mask += [int(trained)] * (len(ids) - len(mask))
            rows.append(Sample(ids, mask, advantage=(-1.0) ** member))
    return Batch(rows, sum(sum(row.loss_mask) for row in rows), 0.0)


def _segments(run: Lengths, prefix: int, workload: Workload) -> Iterator[list[tuple[int, bool]]]:
    """What follows the prefix, as lengths that are trained or not."""
    turns = [
        (min(written, _LONGEST), min(read, _LONGEST))
        for written, read in zip(run.written, run.read, strict=True)
    ] * workload.stretch
    room, pieces = workload.window - _RESERVE - prefix, list[tuple[int, bool]]()
    for done, (written, read) in enumerate(turns[:-1], 1):
        pieces += [(written, True), (read, False)]
        if (excess := sum(count for count, _ in pieces) - room) > 0:
            yield [*pieces[:-1], (max(1, read - excess), False), (_SUMMARY, True)]
            carried = [sum(map(sum, turns[done - kept : done])) + _SUMMARY for kept in (2, 1, 0)]
            pieces = [(next(size for size in carried if size < room), False)]
    yield [*pieces, (turns[-1][0], True)]
