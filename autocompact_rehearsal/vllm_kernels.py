"""The C++ kernels of vLLM's CPU platform, written in PyTorch.

Each function has the name and the positional arguments of an operator in `vllm._cpu_ops`. They
cover full causal attention and SiLU experts, and refuse anything else.

A step's tokens lie in one flat tensor. Row `r` of the batch owns `starts[r] : starts[r + 1]` of
it, and `requests[r]` is that row's index in vLLM's tables of running requests.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention, silu

from autocompact.utils.hashing import derive_seed

_KERNELS: list[Callable[..., object]] = []


def install() -> None:
    """Put the kernels where vLLM looks for its compiled ones."""
    for kernel in _KERNELS:
        setattr(torch.ops._C, kernel.__name__, kernel)


def _kernel[Kernel: Callable[..., object]](function: Kernel) -> Kernel:
    _KERNELS.append(function)
    return function


def _rows(requests: Tensor, starts: Tensor) -> Iterator[tuple[int, slice]]:
    """Yield each row's request and the slice of the step's tokens that it owns."""
    for request, (start, stop) in zip(requests.tolist(), pairwise(starts.tolist()), strict=False):
        yield request, slice(start, stop)


def _owners(requests: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each token of the step, its request and its offset within its row."""
    starts = starts[: len(requests) + 1].long()
    rows = torch.repeat_interleave(starts.diff())
    return requests[rows].long(), torch.arange(len(rows)) - starts[rows]


@_kernel
def init_cpu_memory_env(nodes: list[int]) -> None:
    """Leave memory unbound, where vLLM's kernel would bind it to a NUMA node."""


@_kernel
def get_scheduler_metadata(*shapes: object) -> None:
    """Plan nothing, since PyTorch shares attention out among its own threads."""


@_kernel
def gather_block_table_cpu(table: Tensor, out: Tensor, requests: Tensor, *sizes: object) -> None:
    """Copy the batch's rows of the block table."""
    out[: len(requests)] = table[requests]


@_kernel
def compute_slot_mapping_cpu(
    table: Tensor,
    slots: Tensor,
    requests: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    """Find each token's slot in the paged KV cache."""
    slots.fill_(padding)
    if enabled:
        owners, _ = _owners(requests, starts)
        positions = positions[: len(owners)]
        blocks = table[owners, positions // block_size]
        slots[: len(owners)] = blocks * block_size + positions % block_size


@_kernel
def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    draft_inputs: Tensor,
    requests: Tensor,
    starts: Tensor,
    all_ids: Tensor,
    prompt_lengths: Tensor,
    computed: Tensor,
) -> None:
    """Fill in the input ids of the rows that are still reading their prompts."""
    owners, offsets = _owners(requests, starts)
    [reading] = torch.where(computed[owners] < prompt_lengths[owners])
    owners = owners[reading]
    input_ids[reading] = all_ids[owners, computed[owners] + offsets[reading]].to(input_ids.dtype)


@_kernel
def prepare_pos_seq_lens_cpu(
    requests: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    """Fill in each token's position, and each row's length after this step."""
    owners, offsets = _owners(requests, starts)
    positions[: len(owners)] = computed[owners] + offsets
    lengths.zero_()
    lengths[: len(requests)] = computed[requests] + starts[: len(requests) + 1].diff()


@_kernel
def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    requests: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prompt_lengths: Tensor,
    *drafts: object,
) -> Tensor:
    """Feed each decoding row its last sampled token, and return where logits are wanted."""
    ends = starts[1 : len(requests) + 1].long() - 1
    decoding = lengths[: len(requests)] > prompt_lengths[requests]
    input_ids[ends[decoding]] = last_sampled[requests[decoding]].flatten().to(input_ids.dtype)
    return ends


@_kernel
def post_update_cpu(
    requests: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    accepted: Tensor,
    rejected: Tensor,
    starts: Tensor,
    all_ids: Tensor,
    total_lengths: Tensor,
) -> None:
    """Append the sampled tokens to their requests, and count the step's tokens as computed."""
    [rows] = torch.where(accepted[: len(requests)] > 0)
    owners, tokens = requests[rows].long(), sampled[rows, 0]
    last_sampled.view(-1)[owners] = tokens.to(last_sampled.dtype)
    all_ids[owners, total_lengths[owners]] = tokens.to(all_ids.dtype)
    total_lengths[owners] += 1
    if token_counts is not None:
        token_counts[owners, tokens] += 1
    computed[requests] += starts[: len(requests) + 1].diff() - rejected[: len(requests)]


@_kernel
def gumbel_sample_cpu(
    logits: Tensor,
    requests: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    *modes: object,
) -> Tensor:
    """Draw a token for each row. The draw depends on the request's seed and position alone."""
    tokens = logits.argmax(-1)
    settings = temperatures[requests].tolist(), seeds[requests].tolist(), positions.tolist()
    for row, (temperature, seed, position) in enumerate(zip(*settings, strict=True)):
        if temperature:
            scores = logits[row].float() / (temperature if apply_temperature else 1)
            generator = torch.Generator().manual_seed(derive_seed(seed, position))
            tokens[row] = torch.multinomial(scores.softmax(-1), 1, generator=generator)
    return tokens


@_kernel
def cpu_attn_reshape_and_cache(
    key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *formats: object
) -> None:
    """Store the step's keys and values. A cache is blocks x heads x block size x head size."""
    [tokens] = torch.where(slots >= 0)
    blocks, offsets = slots[tokens] // keys.shape[2], slots[tokens] % keys.shape[2]
    keys[blocks, :, offsets] = key[tokens]
    values[blocks, :, offsets] = value[tokens]


@_kernel
def cpu_attention_with_kv_cache(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    starts: Tensor,
    lengths: Tensor,
    scale: float,
    causal: bool,
    alibi: Tensor | None,
    window: int,
    table: Tensor,
    softcap: float,
    plan: None,
    sinks: Tensor | None,
    *formats: object,
) -> None:
    """Attend from each row's new tokens to all of its cached ones."""
    if not causal or window != -1 or softcap or alibi is not None or sinks is not None:
        raise NotImplementedError("cluster.device=cpu supports only full causal attention")
    block_size = keys.shape[2]
    for row, (length, own) in enumerate(_rows(lengths, starts)):
        blocks = table[row, : (length + block_size - 1) // block_size]
        key, value = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for cache in (keys, values)
        )
        new = own.stop - own.start
        seen = torch.ones(new, length, dtype=torch.bool).tril(length - new) if new > 1 else None
        out[own] = scaled_dot_product_attention(
            query[None, own].transpose(1, 2), key, value, seen, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)


@_kernel
def prepack_moe_weight(weight: Tensor, out: Tensor, instruction_set: str) -> None:
    """Keep the experts' weights in their plain layout."""
    out.copy_(weight)


@_kernel
def cpu_fused_moe(
    out: Tensor,
    hidden: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    routing_weights: Tensor,
    experts: Tensor,
    unweighted: bool,
    activation: str,
    instruction_set: str,
) -> None:
    """Sum each token's chosen experts by their routing weights."""
    if activation != "silu" or unweighted or gate_up_bias is not None or down_bias is not None:
        raise NotImplementedError("cluster.device=cpu supports only SiLU experts with no bias")
    total = torch.zeros_like(hidden)
    for expert in experts.unique().tolist():
        tokens, choices = torch.where(experts == expert)
        gate, up = (hidden[tokens] @ gate_up[expert].T).chunk(2, dim=-1)
        result = (silu(gate) * up) @ down[expert].T
        total[tokens] += result * routing_weights[tokens, choices, None]
    out.copy_(total)
