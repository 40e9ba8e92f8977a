"""Attention kernels that also give each query's log-sum-exp, by which two results are merged.

Tensors are [1, heads, tokens, depth], and keys may have fewer heads than queries.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

aten = torch.ops.aten
type Tensors = Sequence[torch.Tensor]
# Shorter blocks use flash attention, as cuDNN refuses some, and builds a plan for each new shape.
_CUDNN_LEAST = 64


class Kernel(Protocol):
    """The forward and backward passes of attention over one block."""

    def forward(self, qkv: Tensors, causal: bool, scale: float) -> Sequence[Any]:
        """Return the output, the log-sum-exp, and whatever else the backward pass needs."""

    def backward(
        self, grad: torch.Tensor, qkv: Tensors, result: Sequence[Any], causal: bool, scale: float
    ) -> Any:
        """Return the gradients of the query, the key and the value."""


class Cpu:
    """Torch's flash attention for the CPU."""

    def forward(self, qkv: Tensors, causal: bool, scale: float) -> Any:
        """Run the CPU kernel's forward pass."""
        return aten._scaled_dot_product_flash_attention_for_cpu(*qkv, 0.0, causal, scale=scale)

    def backward(
        self, grad: torch.Tensor, qkv: Tensors, result: Sequence[Any], causal: bool, scale: float
    ) -> Any:
        """Run the CPU kernel's backward pass."""
        kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return kernel(grad, *qkv, *result, 0.0, causal, scale=scale)


class Flash:
    """Torch's flash attention for CUDA."""

    def forward(self, qkv: Tensors, causal: bool, scale: float) -> Any:
        """Run flash attention's forward pass."""
        return aten._scaled_dot_product_flash_attention(*qkv, 0.0, causal, scale=scale)

    def backward(
        self, grad: torch.Tensor, qkv: Tensors, result: Sequence[Any], causal: bool, scale: float
    ) -> Any:
        """Run flash attention's backward pass."""
        kernel = aten._scaled_dot_product_flash_attention_backward
        return kernel(grad, *qkv, *result[:6], 0.0, causal, *result[6:8], scale=scale)


class Cudnn(Flash):
    """The attention of cuDNN, which leaves tiny blocks to flash attention."""

    def forward(self, qkv: Tensors, causal: bool, scale: float) -> Any:
        """Run cuDNN's forward pass, or flash attention's on a tiny block."""
        if _is_tiny(qkv):
            return super().forward(qkv, causal, scale)
        return aten._scaled_dot_product_cudnn_attention(*qkv, None, True, 0.0, causal, scale=scale)

    def backward(
        self, grad: torch.Tensor, qkv: Tensors, result: Sequence[Any], causal: bool, scale: float
    ) -> Any:
        """Run the backward pass of the kernel that ran the forward pass."""
        if _is_tiny(qkv):
            return super().backward(grad, qkv, result, causal, scale)
        kernel, stored = aten._scaled_dot_product_cudnn_attention_backward, result[:2]
        return kernel(
            grad, *qkv, *stored, *result[6:8], None, *result[2:6], 0.0, causal, scale=scale
        )


def _is_tiny(qkv: Tensors) -> bool:
    return min(tensor.shape[2] for tensor in qkv) < _CUDNN_LEAST


# The kernels of each kind of device, with the fastest first.
KERNELS: dict[str, dict[str, Kernel]] = {
    "cpu": {"cpu": Cpu()},
    "cuda": {"cudnn": Cudnn(), "flash": Flash()},
}
