"""Rows into micro-batches, and a micro-batch into one sequence that holds each prefix once."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, count, pairwise
from operator import ne

import torch

from autocompact.train.batch import PADDING, Row

# At about this position, a token's attention costs as much as the rest of its layer.
_EVEN_POSITION = 6000
# Sharing saves no memory where keys are gathered, so rows at their full length have a limit too.
_MOST_SHARING = 8
type Shares = list[list[list[Row]]]


def plan(rows: Sequence[Row], max_tokens: int, ranks: int = 1) -> Shares:
    """Each rank's micro-batches, of at most `max_tokens` once packed. A longer row goes alone.

    ZeRO-3 keeps the ranks in step, so each gets as many, and those of one pass cost alike.
    """
    ordered = sorted((row for row in rows if row.read), key=lambda row: row.ids[: row.read])
    shared = _shared(ordered)

    def cut(max_cost: int) -> list[tuple[int, list[Row]]]:
        parts: list[tuple[int, list[Row]]] = []
        tokens = unpacked = 0
        for row, known in zip(ordered, shared, strict=True):
            tokens, unpacked = tokens + row.read - known, unpacked + row.read
            fits = parts and max(tokens, unpacked / _MOST_SHARING) <= max_tokens
            if fits and (cost := parts[-1][0] + _cost(row.read) - _cost(known)) <= max_cost:
                parts[-1] = cost, parts[-1][1]
                parts[-1][1].append(row)
            else:
                parts.append((_cost(row.read), [row]))
                tokens = unpacked = row.read
        return parts

    total = sum(_cost(row.read) for row in ordered)
    slots = max(1, -(-len(cut(total)) // ranks)) * ranks
    least = bisect_left(range(total), True, key=lambda cost: len(cut(cost)) <= slots)
    parts = [part for _, part in sorted(cut(least), key=lambda part: -part[0])]
    parts += [[PADDING]] * (slots - len(parts))
    return [parts[rank::ranks] for rank in range(ranks)]


def _cost(tokens: int) -> int:
    return tokens + tokens * tokens // (2 * _EVEN_POSITION)


def _shared(rows: Sequence[Row]) -> list[int]:
    """How many of its first tokens each row has in common with the one before it."""
    found = [0] if rows else []
    for first, second in pairwise(rows):
        most = min(first.read, second.read)
        found.append(min(most, next(compress(count(), map(ne, first.ids, second.ids)), most)))
    return found


@dataclass(frozen=True)
class Stretch:
    """The tokens that one row adds to the sequence. They attend to `prefix` and to each other."""

    own: slice
    prefix: torch.Tensor  # Places in the sequence.


@dataclass(frozen=True)
class Packed:
    ids: torch.Tensor
    positions: torch.Tensor
    stretches: list[Stretch]
    places: list[torch.Tensor]  # For each row, where each token that it reads lies.


def pack(rows: Sequence[Row], device: torch.device) -> Packed:
    """Exact for rows in any order, and shortest for the order that `plan` gives."""
    ids: list[int] = []
    positions, stretches, places = [], [], []
    path = torch.arange(0)
    for row, known in zip(rows, _shared(rows), strict=True):
        own, length = len(ids), row.read if ids else max(1, row.read)  # Padding needs a token.
        ids += row.ids[known:length]
        positions.append(torch.arange(known, length))
        if length > known:
            stretches.append(Stretch(slice(own, len(ids)), path[:known].to(device)))
        path = torch.cat([path[:known], torch.arange(own, len(ids))])
        places.append(path)
    sequence = torch.tensor([ids], device=device)
    return Packed(sequence, torch.cat(positions)[None].to(device), stretches, places)
