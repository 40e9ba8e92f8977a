"""Attention kernels that also give each query's log-sum-exp, by which two results are merged.

Tensors are [1, heads, tokens, depth], and keys may have fewer heads than queries.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

aten = torch.ops.aten
type Tensors = Sequence[torch.Tensor]
_CUDNN_LEAST = 64  # It refuses some tiny blocks, and builds a plan for each new shape.


class Kernel(Protocol):
    def forward(self, qkv: Tensors, causal: bool, scale: float) -> Sequence[Any]:
        """The output, the log-sum-exp, and whatever else the backward pass wants."""

    def backward(
        self, grad: torch.Tensor, qkv: Tensors, result: Sequence[Any], causal: bool, scale: float
    ) -> Any:
        """The gradients of `qkv`."""


class Cpu:
    def forward(self, qkv: Tensors, causal: bool, scale: float) -> Any:
        return aten._scaled_dot_product_flash_attention_for_cpu(*qkv, 0.0, causal, scale=scale)

    def backward(
        self, grad: torch.Tensor, qkv: Tensors, result: Sequence[Any], causal: bool, scale: float
    ) -> Any:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return kernel(grad, *qkv, *result, 0.0, causal, scale=scale)


class Flash:
    def forward(self, qkv: Tensors, causal: bool, scale: float) -> Any:
        return aten._scaled_dot_product_flash_attention(*qkv, 0.0, causal, scale=scale)

    def backward(
        self, grad: torch.Tensor, qkv: Tensors, result: Sequence[Any], causal: bool, scale: float
    ) -> Any:
        kernel = aten._scaled_dot_product_flash_attention_backward
        return kernel(grad, *qkv, *result[:6], 0.0, causal, *result[6:8], scale=scale)


class Cudnn(Flash):
    def forward(self, qkv: Tensors, causal: bool, scale: float) -> Any:
        if _is_tiny(qkv):
            return super().forward(qkv, causal, scale)
        return aten._scaled_dot_product_cudnn_attention(*qkv, None, True, 0.0, causal, scale=scale)

    def backward(
        self, grad: torch.Tensor, qkv: Tensors, result: Sequence[Any], causal: bool, scale: float
    ) -> Any:
        if _is_tiny(qkv):
            return super().backward(grad, qkv, result, causal, scale)
        kernel, stored = aten._scaled_dot_product_cudnn_attention_backward, result[:2]
        return kernel(
            grad, *qkv, *stored, *result[6:8], None, *result[2:6], 0.0, causal, scale=scale
        )


def _is_tiny(qkv: Tensors) -> bool:
    return min(tensor.shape[2] for tensor in qkv) < _CUDNN_LEAST


# For each kind of device, the fastest first.
KERNELS: dict[str, dict[str, Kernel]] = {
    "cpu": {"cpu": Cpu()},
    "cuda": {"cudnn": Cudnn(), "flash": Flash()},
}
