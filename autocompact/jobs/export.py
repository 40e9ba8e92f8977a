"""Turns any checkpoint into a folder that transformers and vLLM load. It needs no GPU."""

from pathlib import Path

import msgspec
import torch

from autocompact.config import Config
from autocompact.errors import UserError
from autocompact.files import atomic_folder
from autocompact.formats.load import load_format
from autocompact.lineage import write_lineage
from autocompact.models import read_model
from autocompact.runner.folder import read_manifest
from autocompact.runner.identity import identity
from autocompact.train.checkpoints import saved_checkpoints
from autocompact.train.learner import trainable
from autocompact.train.lora import add_adapters, merged_weights
from autocompact.train.shards import load_state, read_layout


def export_checkpoint(source: Path, output: Path) -> Path:
    """`source` is a checkpoint, or a run, whose newest is taken. Gives the checkpoint."""
    checkpoint = (saved_checkpoints(source) or [source])[-1].absolute()
    if not (checkpoint / "learner.json").is_file():
        raise UserError(f"{source} is neither a checkpoint nor a run that has one")
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise UserError(f"{output} exists, and would be overwritten")
    manifest = read_manifest(checkpoint.parent.parent)
    config, [recorded] = msgspec.convert(manifest.config, Config), manifest.identity.values()
    if recorded["policy.model"] != identity(config)["policy.model"]:
        raise UserError(f"{config.policy.model} has changed since the run started from it")
    model = read_model(config, getattr(torch, read_layout(checkpoint).dtype))
    add_adapters(model, config.learner, config.seed)
    if config.learner.lora_rank:
        for weight in trainable(model).values():
            weight.data = weight.data.float()  # They are merged from their float32 masters.

    def put(weight: torch.Tensor, kind: str, values: torch.Tensor) -> None:
        weight.data.copy_(values.view_as(weight))

    load_state(checkpoint, trainable(model), put, kinds=("weights",))
    with atomic_folder(output.absolute()) as folder:
        model.save_pretrained(folder, state_dict=dict(merged_weights(model)))
        load_format(config.policy).tokenizer.save_pretrained(folder)
        write_lineage(checkpoint.parent.parent, folder)
    return checkpoint
