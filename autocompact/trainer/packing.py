"""Splits samples into micro-batches, and packs each into a sequence that holds a prefix once."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, count, pairwise
from operator import ne

import torch

from autocompact.rl.batch import PADDING, Sample

# At about this position, a token's attention costs as much as the rest of its layer.
_EVEN_POSITION = 6000
# Sharing saves no memory where a prefix's keys are gathered, so the unpacked length of a
# micro-batch is limited too, to this multiple of the packed limit.
_MOST_SHARING = 8
type Shares = list[list[list[Sample]]]  # For each rank, the samples of each of its micro-batches.


def plan(samples: Sequence[Sample], max_tokens: int, ranks: int = 1) -> Shares:
    """Return each rank's micro-batches, of at most `max_tokens` once packed.

    A longer sample goes alone. ZeRO-3 keeps the ranks in step, so each rank gets the same number of
    micro-batches, and those that run at the same time have similar costs.
    """
    ordered = sorted(
        (sample for sample in samples if sample.input_length),
        key=lambda sample: sample.ids[: sample.input_length],
    )
    shared = _shared(ordered)

    def cut(max_cost: int) -> list[tuple[int, list[Sample]]]:
        """Return micro-batches and their costs, starting a new one at either limit."""
        parts: list[tuple[int, list[Sample]]] = []
        tokens = unpacked = 0
        for sample, known in zip(ordered, shared, strict=True):
            tokens, unpacked = tokens + sample.input_length - known, unpacked + sample.input_length
            fits = parts and max(tokens, unpacked / _MOST_SHARING) <= max_tokens
            if (
                fits
                and (cost := parts[-1][0] + _cost(sample.input_length) - _cost(known)) <= max_cost
            ):
                parts[-1] = cost, parts[-1][1]
                parts[-1][1].append(sample)
            else:
                parts.append((_cost(sample.input_length), [sample]))
                tokens = unpacked = sample.input_length
        return parts

    total = sum(_cost(sample.input_length) for sample in ordered)
    slots = max(1, -(-len(cut(total)) // ranks)) * ranks
    least = bisect_left(range(total), True, key=lambda cost: len(cut(cost)) <= slots)
    parts = [part for _, part in sorted(cut(least), key=lambda part: -part[0])]
    parts += [[PADDING]] * (slots - len(parts))
    return [parts[rank::ranks] for rank in range(ranks)]


def _cost(tokens: int) -> int:
    """Estimate the work for a sequence: a linear part, and attention's quadratic part."""
    return tokens + tokens * tokens // (2 * _EVEN_POSITION)


def _shared(samples: Sequence[Sample]) -> list[int]:
    """Return the length of the prefix that each sample shares with the one before it."""
    found = [0] if samples else []
    for first, second in pairwise(samples):
        most = min(first.input_length, second.input_length)
        found.append(min(most, next(compress(count(), map(ne, first.ids, second.ids)), most)))
    return found


@dataclass(frozen=True)
class Stretch:
    """The tokens that a sample adds to the sequence. They attend to `prefix` and to each other."""

    own: slice
    prefix: torch.Tensor  # The places in the sequence of the sample's shared prefix.


@dataclass(frozen=True)
class Packed:
    """A micro-batch as one sequence, in which the samples share their common prefixes."""

    ids: torch.Tensor
    positions: torch.Tensor
    stretches: list[Stretch]
    places: list[torch.Tensor]  # For each sample, the place in the sequence of each input token.


def pack(samples: Sequence[Sample], device: torch.device) -> Packed:
    """Pack the samples into one sequence.

    The result is exact for any order of samples, and shortest for the order that `plan` gives.
    """
    ids: list[int] = []
    positions, stretches, places = [], [], []
    path = torch.arange(0)
    for sample, known in zip(samples, _shared(samples), strict=True):
        own = len(ids)
        length = sample.input_length if ids else max(1, sample.input_length)  # 1 for PADDING.
        ids += sample.ids[known:length]
        positions.append(torch.arange(known, length))
        if length > known:
            stretches.append(Stretch(slice(own, len(ids)), path[:known].to(device)))
        path = torch.cat([path[:known], torch.arange(own, len(ids))])
        places.append(path)
    sequence = torch.tensor([ids], device=device)
    return Packed(sequence, torch.cat(positions)[None].to(device), stretches, places)
