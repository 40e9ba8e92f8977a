"""LoRA adapters, and a model's weights with its adapters merged in."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from autocompact.config import LearnerConfig
from autocompact.trainer.shards import load_state, read_layout
from autocompact.utils.files import find_model
from autocompact.utils.results import atomic_folder


def add_adapters(model: Any, config: LearnerConfig, seed: int) -> None:
    """Add LoRA adapters to every linear layer but the head, if `learner.lora_rank` is set.

    Fused experts and their router stay as they are.
    """
    if not config.lora_rank:
        return
    from peft import inject_adapter_in_model

    targets = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings()
    ]
    torch.manual_seed(seed)
    inject_adapter_in_model(_settings(config, targets), model)


def _settings(config: LearnerConfig, targets: list[str], base: str | None = None) -> Any:
    from peft import LoraConfig

    assert config.lora_rank
    alpha: Any = config.lora_alpha or 2 * config.lora_rank
    shape = {"r": config.lora_rank, "lora_alpha": alpha, "target_modules": targets}
    return LoraConfig(**shape, base_model_name_or_path=base, task_type="CAUSAL_LM")


def export_adapter(
    checkpoint: Path, config: LearnerConfig, model: str, folder: Path, label: str
) -> None:
    """Write a checkpoint's adapter in the form that PEFT and vLLM load.

    Reading it from a checkpoint makes this work for either runtime.
    """
    rank, adapter = config.lora_rank, {}
    sizes = read_layout(checkpoint).sizes
    weights = {name: torch.empty(size) for name, size in sizes.items()}
    load_state(checkpoint, weights, lambda weight, _, values: weight.copy_(values), ("weights",))
    for name, weight in weights.items():
        shape: Any = (rank, -1) if ".lora_A." in name else (-1, rank)
        adapter[f"base_model.model.{name.replace('.default.', '.')}"] = weight.view(shape)
    targets = sorted({name.partition(".lora_")[0] for name in sizes})
    with atomic_folder(folder, label) as partial:
        _settings(config, targets, find_model(model)).save_pretrained(partial)
        save_file(adapter, partial / "adapter_model.safetensors", {"format": "pt"})


def merged_weights(
    model: Any, whole: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.detach
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each weight with its adapter merged in, under the base model's name for it.

    `whole` gathers a sharded weight.
    """
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            continue
        weight = whole(parameter)
        if name.endswith(".base_layer.weight"):
            layer = model.get_submodule(name.removesuffix(".base_layer.weight"))
            down, up = (whole(part["default"].weight) for part in (layer.lora_A, layer.lora_B))
            weight = weight.float() + layer.scaling["default"] * up.float() @ down.float()
        yield name.replace(".base_layer.", "."), weight.to(parameter.dtype)
