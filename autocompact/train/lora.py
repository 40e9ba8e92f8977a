"""LoRA adapters, and a model's weights with its adapters merged in."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from autocompact.config import LearnerConfig


def add_adapters(model: Any, config: LearnerConfig, seed: int) -> None:
    """On every linear layer but the head. Fused experts and their router stay as they are."""
    if not config.lora_rank:
        return
    from peft import LoraConfig, inject_adapter_in_model

    targets = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings()
    ]
    alpha: Any = config.lora_alpha or 2 * config.lora_rank
    torch.manual_seed(seed)
    settings = LoraConfig(r=config.lora_rank, lora_alpha=alpha, target_modules=targets)
    inject_adapter_in_model(settings, model)


def merged_weights(
    model: Any, whole: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.detach
) -> Iterator[tuple[str, torch.Tensor]]:
    """One at a time, under the base model's names. `whole` gathers a sharded weight."""
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            continue
        weight = whole(parameter)
        if name.endswith(".base_layer.weight"):
            layer = model.get_submodule(name.removesuffix(".base_layer.weight"))
            down, up = (whole(part["default"].weight) for part in (layer.lora_A, layer.lora_B))
            weight = weight.float() + layer.scaling["default"] * up.float() @ down.float()
        yield name.replace(".base_layer.", "."), weight.to(parameter.dtype)
