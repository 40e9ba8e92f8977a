"""Attention over a packed sequence, registered with transformers' attention interface.

A stretch is the run of tokens that one sample adds to the sequence (see `packing`).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from autocompact.trainer.kernels import Kernel
from autocompact.trainer.packing import Stretch

# The output, its log-sum-exp, and each block's other results, which the backward pass needs.
type Result = tuple[torch.Tensor, torch.Tensor, list[Any]]


@dataclass
class Layout:
    """Describes one pass's packed sequence, and keeps attention outputs to avoid recomputation."""

    stretches: Sequence[Stretch]
    kernel: Kernel | None = None  # With None, torch picks the kernel.
    room: float = 0  # The bytes that are left for kept outputs.
    kept: dict[object, Result | None] = field(default_factory=dict)


@torch.compiler.disable
def attend(
    module: object,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    scaling: float,
    layout: Layout | None = None,
    **_: object,
) -> tuple[torch.Tensor, None]:
    """Return the attention output, in which each token sees only its own sample's earlier tokens.

    With no layout, this is ordinary causal attention.
    """
    if extra := query.shape[-1] - value.shape[-1]:  # Latent attention has shorter values.
        padded = pad(value, (0, extra))
        return attend(module, query, key, padded, None, scaling, layout)[0][..., :-extra], None
    if layout is None:
        return _causal(query, key, value, scaling), None
    if layout.kernel is None:
        return _sample_by_sample(query, key, value, scaling, layout.stretches), None
    qkv = (tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in (query, key, value))
    output: torch.Tensor = _InBlocks.apply(*qkv, scaling, layout, module)
    return output.transpose(1, 2), None


def _causal(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
) -> torch.Tensor:
    if query.dtype == torch.float32:  # CUDA's one fused float32 kernel needs equal head counts.
        groups = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    return scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=scale, enable_gqa=key.shape != query.shape
    ).transpose(1, 2)


def _sample_by_sample(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    stretches: Sequence[Stretch],
) -> torch.Tensor:
    """Attend over each whole sample as transformers does, which repeats the work on prefixes."""
    everywhere = torch.arange(query.shape[2], device=query.device)
    samples = [torch.cat([each.prefix, everywhere[each.own]]) for each in stretches]
    places, sizes = torch.cat(samples), [len(sample) for sample in samples]
    parts = (tensor.index_select(2, places).split(sizes, 2) for tensor in (query, key, value))
    outputs = [
        _causal(q, k, v, scale)[:, len(stretch.prefix) :]
        for stretch, q, k, v in zip(stretches, *parts, strict=True)
    ]
    return torch.cat(outputs, 1)


class _InBlocks(torch.autograd.Function):
    """Computes a stretch's attention in two blocks: causal on itself, unmasked on its prefix."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        *qkv, scale, layout, layer = arguments
        recomputing = layer in layout.kept
        output, lse, rests = result = layout.kept.pop(layer, None) or _merged(qkv, scale, layout)
        if not recomputing:
            layout.room -= output.nbytes
            layout.kept[layer] = result if layout.room >= 0 else None
        ctx.save_for_backward(*qkv, output, lse)
        ctx.others = scale, layout, rests
        return output.detach()  # The kept output must not hold on to the graph.

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (*qkv, output, lse), (scale, layout, rests) = ctx.saved_tensors, ctx.others
        grad = grad.transpose(1, 2).contiguous().transpose(1, 2)
        # A prefix's keys add up the gradients of many samples, so their sums are float32.
        queries = torch.empty_like(qkv[0])
        sums = [torch.zeros_like(tensor, dtype=lse.dtype) for tensor in qkv[1:]]
        blocks = _blocks(qkv, layout.stretches)
        for (own, prefix, block), (shape, *rest) in zip(blocks, rests, strict=True):
            # Given the merged output and log-sum-exp, a kernel gives its block's exact part.
            result = output[:, :, own], lse[:, :, own].contiguous().view(shape), *rest
            parts = layout.kernel.backward(grad[:, :, own], block, result, prefix is None, scale)
            queries[:, :, own] = parts[0] if prefix is None else queries[:, :, own] + parts[0]
            for total, part in zip(sums, parts[1:], strict=True):
                if prefix is None:
                    total[:, :, own] += part
                else:
                    total.index_add_(2, prefix, part.to(total.dtype))
        return queries, *(total.to(queries.dtype) for total in sums), None, None, None


def _blocks(
    qkv: Sequence[torch.Tensor], stretches: Sequence[Stretch]
) -> Iterator[tuple[slice, torch.Tensor | None, list[torch.Tensor]]]:
    """Yield each block's query places, its prefix (None if it is causal), and its tensors."""
    for stretch in stretches:
        own = [tensor[:, :, stretch.own] for tensor in qkv]
        yield stretch.own, None, own
        if len(stretch.prefix):
            seen = (t.transpose(1, 2).index_select(1, stretch.prefix) for t in qkv[1:])
            yield stretch.own, stretch.prefix, [own[0], *(t.transpose(1, 2) for t in seen)]


def _merged(qkv: Sequence[torch.Tensor], scale: float, layout: Layout) -> Result:
    """Attend over each block, and merge each stretch's two results by their log-sum-exp."""
    assert layout.kernel
    output, rests = torch.empty_like(qkv[0]), []
    lse = output.new_empty(output.shape[:3], dtype=torch.promote_types(output.dtype, torch.float32))
    for own, prefix, block in _blocks(qkv, layout.stretches):
        part, part_lse, *rest = layout.kernel.forward(block, prefix is None, scale)
        rests.append((part_lse.shape, *rest))
        part_lse = part_lse.reshape(part.shape[:3])
        if prefix is None:
            output[:, :, own], lse[:, :, own] = part, part_lse
        else:
            weight = (part_lse - lse[:, :, own]).sigmoid()[..., None]
            output[:, :, own].lerp_(part, weight.to(part.dtype))
            lse[:, :, own] = torch.logaddexp(lse[:, :, own], part_lse)
    return output, lse, rests
