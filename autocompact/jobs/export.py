"""Turns any checkpoint into a folder that transformers and vLLM load. It needs no GPU."""

from pathlib import Path

import torch

from autocompact.errors import UserError
from autocompact.jobs.identity import model_identity
from autocompact.jobs.lineage import write_lineage
from autocompact.models.formats.load import load_format
from autocompact.models.weights import read_model
from autocompact.records.folder import read_manifest
from autocompact.trainer.checkpoints import saved_checkpoints
from autocompact.trainer.learner import trainable
from autocompact.trainer.lora import add_adapters, merged_weights
from autocompact.trainer.shards import load_state, read_layout
from autocompact.utils.results import atomic_folder, damage_in


def export_checkpoint(source: Path, output: Path, base: str | None = None) -> Path:
    """Write a checkpoint as a model folder, and return the checkpoint's path.

    `source` is a checkpoint, or a run, whose newest checkpoint is taken. `base` is the new place of
    the run's starting model, if that has moved.
    """
    checkpoint = (saved_checkpoints(source) or [source])[-1].absolute()
    if not (checkpoint / "learner.json").is_file():
        raise UserError(f"{source} is neither a checkpoint nor a run that has one")
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise UserError(f"{output} exists, and would be overwritten")
    if name := damage_in(checkpoint):
        raise UserError(f"{checkpoint / name} is damaged: export another checkpoint")
    run = checkpoint.parent.parent
    if checkpoint.parent.name != "checkpoints" or not (run / "manifest.json").exists():
        run = checkpoint  # A checkpoint has its own copies of the manifest and the lineage.
    manifest = read_manifest(run)
    config, [recorded] = manifest.settings(), manifest.identity.values()
    config.policy.model = base or config.policy.model
    advice = "give the model that the run started from with --model"
    try:
        if recorded["policy.model"] != model_identity(config.policy.model):
            raise UserError(f"{config.policy.model} has changed since the run started from it")
    except UserError as error:
        raise UserError(f"{error}: {advice}") from error
    model = read_model(config.policy.model, getattr(torch, read_layout(checkpoint).dtype))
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
        write_lineage(run, folder)
    return checkpoint
