"""Finds which of the update's fast paths a model and its device can take, and switches them on."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.modeling_layers import GradientCheckpointingLayer

from autocompact.rl.batch import Batch, Sample
from autocompact.trainer import KEPT_SHARE
from autocompact.trainer.attention import Layout, attend
from autocompact.trainer.head import prepare_head
from autocompact.trainer.kernels import KERNELS, Kernel
from autocompact.trainer.packing import Shares, pack, plan

# These can be packed: their tokens interact only in causal attention, and the output layer is last.
PACKED_MODELS = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    *("glm4", "glm4_moe", "glm4_moe_lite", "deepseek_v3"),  # Kimi K2 is a deepseek_v3.
)
_CPU_TOKENS = 2048
_ATTENTION = "autocompact"

AttentionInterface.register(_ATTENTION, attend)


@dataclass(frozen=True)
class Route:
    """The fast paths that an update takes. The default is the plain path, which takes none."""

    description: str = "plain"  # For the log.
    packs: bool = False
    kernel: Kernel | None = None
    kept_bytes: float = 0  # The memory for attention outputs that are kept, not recomputed.
    on_cpu: bool = False

    def share_out(self, batch: Batch, max_tokens: int, ranks: int = 1) -> Shares:
        """Return each rank's micro-batches. On the plain path, each holds one sample."""
        if self.on_cpu:  # There a large tensor gets fresh pages each time, which is slow.
            longest = max((sample.input_length for sample in batch.samples), default=0)
            max_tokens = min(max_tokens, max(_CPU_TOKENS, 4 * longest))
        return plan(batch.samples, max_tokens if self.packs else 1, ranks)


def speed_up(
    model: Any,
    device: torch.device,
    packing: bool = True,
    gpu_kernels: bool = False,
    compiled: bool = False,
    kept_gb: float | None = None,
) -> Route:
    """Switch on the fast paths that suit the model and the device, and return the route.

    Call it after activation checkpointing is set. The options are the `learner` keys.
    """
    if cause := _obstacle(model.config) if packing else "learner.packing is off":
        return Route(f"plain path, one sample at a time, as {cause}")
    model.set_attn_implementation(_ATTENTION)
    prepare_head(model.get_output_embeddings())
    notes, kernel = ["packed samples with shared prefixes", "logits in chunks"], None
    if device.type == "cpu" or gpu_kernels:
        for name, candidate in KERNELS.get(device.type, {}).items():
            if not (fault := _fault(candidate, model, device)):
                kernel = candidate
                notes.append(f"{name} attention in blocks")
                break
            notes.append(f"no {name} attention ({fault})")
    kept = KEPT_SHARE * _memory(device) if kept_gb is None else kept_gb * 2**30
    if kernel is None:
        notes.append(
            "torch's own attention" + ("" if gpu_kernels else " (see learner.gpu_kernels)")
        )
    if not (kernel and model.is_activation_checkpointing):
        kept = 0
    notes += [f"up to {kept / 2**30:.1f} GiB of attention outputs kept"] if kept else []
    if any(".experts." in name for name, _ in model.named_parameters()):
        experts = model.config._experts_implementation  # With gradients, "auto" is grouped_mm.
        notes.append(f"{'grouped_mm' if experts == 'auto' else experts} experts")
    if compiled:
        compile_layers(model)
        notes.append("compiled layers")
    return Route(", ".join(notes), True, kernel, kept, device.type == "cpu")


def compile_layers(model: Any) -> None:
    """Compile each of the model's transformer layers."""
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.compile(dynamic=True)


def _obstacle(config: Any) -> str | None:
    """Return why this model's samples cannot be packed, or None if they can."""
    if getattr(config, "sliding_window", None):
        return "the model has a sliding window"
    if getattr(config, "index_topk", None):
        return "the model's sparse attention would choose among the tokens of other samples"
    if "linear_attention" in (getattr(config, "layer_types", None) or ()):
        return "the model's linear attention would carry its state from one sample into the next"
    if config.model_type not in PACKED_MODELS:
        return f"{config.model_type} is not among the models that can be packed"
    if (kind := config.rope_parameters["rope_type"]) in ("dynamic", "longrope"):
        return f"the model's {kind} rotary embedding depends on the longest sample"
    return None


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _fault(kernel: Kernel, model: Any, device: torch.device) -> str | None:
    """Test a kernel against torch's attention in this model's shape, and return any fault."""
    config, tails = model.config, ([1] * 99, [2] * 70, [3] * 2)
    packed = pack([Sample([0] * 80 + tail, [1] * (80 + len(tail))) for tail in tails], device)
    depth = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    random = torch.Generator().manual_seed(0)  # The run's own random state stays as it is.
    query, key, value, grad = (
        torch.randn(1, heads, packed.ids.numel(), depth, generator=random).to(device, model.dtype)
        for heads in (config.num_attention_heads, *[config.num_key_value_heads] * 2, 1)
    )
    qkv = query.requires_grad_(), key.requires_grad_(), value.requires_grad_()

    def results(kernel: Kernel | None) -> list[torch.Tensor]:
        output = attend(None, *qkv, None, depth**-0.5, Layout(packed.stretches, kernel))[0]
        return [output, *torch.autograd.grad((output.transpose(1, 2) * grad).sum(), qkv)]

    try:
        pairs = zip(results(kernel), results(None), strict=True)
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    bound = max(1e-5, 4 * torch.finfo(model.dtype).eps)
    agrees = all((ours - theirs).norm() <= bound * theirs.norm() for ours, theirs in pairs)
    return None if agrees else "its results differ from torch's own"
