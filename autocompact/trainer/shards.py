"""A learner's state on disk, as one slice of every weight for each rank.

Any number of ranks can read the state, however many wrote it.
"""

import math
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from autocompact.episode import FORMAT_VERSION
from autocompact.errors import UserError
from autocompact.utils.files import read_json, write_json

MOMENTS = ("exp_avg", "exp_avg_sq")
KINDS = ("weights", *MOMENTS)
type Weights = Mapping[str, torch.Tensor]


class Layout(msgspec.Struct):
    """Describes how a checkpoint is sharded. It is stored as `learner.json`."""

    ranks: int
    step: int  # Adam's step count.
    dtype: str  # The model's dtype. The shards themselves are float32.
    sizes: dict[str, int]
    format: int = FORMAT_VERSION


def save_state(
    folder: Path,
    weights: Weights,
    optimizer: torch.optim.Optimizer,
    own_slice: Callable[[torch.Tensor, str], torch.Tensor],
    rank: int = 0,
    ranks: int = 1,
) -> None:
    """Write this rank's slice of the weights and of Adam's moments, and its random state.

    `own_slice` is given a weight and one of `KINDS`, and returns that slice.
    """
    for kind in KINDS:
        slices = ((name, own_slice(w, kind).detach().flatten()) for name, w in weights.items())
        _write(folder, kind, rank, {name: part.to("cpu", copy=True) for name, part in slices})
    on_gpu = {"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {}
    _write(folder, "random", rank, {"cpu": torch.get_rng_state(), **on_gpu})
    if rank == 0:
        step = max(int(state["step"]) for state in optimizer.state.values() if state)
        dtype = str(next(iter(weights.values())).dtype).removeprefix("torch.")
        write_json(folder / "learner.json", Layout(ranks, step, dtype, _sizes(weights)))


def load_state(
    folder: Path,
    weights: Weights,
    put: Callable[[torch.Tensor, str, torch.Tensor], object],
    kinds: tuple[str, ...] = KINDS,
    rank: int = 0,
    ranks: int = 1,
) -> int:
    """Give `put` this rank's flat slice of each weight and kind, and return Adam's step count.

    The random state is restored too.
    """
    layout = read_layout(folder)
    if layout.sizes != _sizes(weights):
        raise UserError(f"{folder} holds the weights of another model")
    try:
        with ExitStack() as files:

            @cache
            def shard(kind: str, number: int) -> Any:
                return files.enter_context(safe_open(_path(folder, kind, number), "pt"))

            for kind in kinds:
                for name, size in layout.sizes.items():
                    width, stored = math.ceil(size / ranks), math.ceil(size / layout.ranks)
                    start, stop = rank * width, min(size, (rank + 1) * width)
                    part, place = torch.zeros(width), start  # ZeRO-3 pads the last slices.
                    while place < stop:
                        number, offset = divmod(place, stored)
                        count = min(stored - offset, stop - place)
                        piece = shard(kind, number).get_slice(name)[offset : offset + count]
                        part[place - start : place - start + count] = piece
                        place += count
                    put(weights[name], kind, part)
            _restore_random(shard("random", rank % layout.ranks))
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"{folder} is damaged; remove it to go on from the one before: {error}"
        ) from None
    return layout.step


def read_layout(folder: Path) -> Layout:
    """Return the layout of a checkpoint's shards."""
    layout = read_json(folder / "learner.json", Layout)
    if layout.format != FORMAT_VERSION:
        raise UserError(f"{folder} has a newer format: upgrade autocompact to read it")
    return layout


def _restore_random(file: Any) -> None:
    torch.set_rng_state(file.get_tensor("cpu"))
    if "cuda" in file.keys() and torch.cuda.is_initialized():  # noqa: SIM118
        torch.cuda.set_rng_state(file.get_tensor("cuda"))


def _sizes(weights: Weights) -> dict[str, int]:
    return {name: getattr(weight, "ds_numel", weight.numel()) for name, weight in weights.items()}


def _path(folder: Path, kind: str, rank: int) -> Path:
    return folder / f"{kind}.{rank:04d}.safetensors"


def _write(folder: Path, kind: str, rank: int, tensors: dict[str, torch.Tensor]) -> None:
    path = _path(folder, kind, rank)
    try:
        save_file(tensors, path)
        with path.open("rb") as file:
            os.fsync(file.fileno())  # Another node may rename the folder next.
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} cannot be written: {error}") from None
