"""The forward and backward passes of one update, against stock transformers on the same group.

The optimizer's step is the same for both, and is left out. This needs only torch and transformers.
On a GPU the weights are random, and times and memory are extrapolated from two shallow models.
"""

import copy
import gc
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM

from autocompact.rl.batch import Batch
from autocompact.trainer.packing import pack
from autocompact.trainer.route import compile_layers, speed_up
from autocompact.trainer.update import UpdateStep
from benchmarks import ROOT, Line, line
from benchmarks.groups import Workload, make_batch

_SHAPE = json.loads((ROOT / "configs/shapes/qwen3-coder-30b-a3b-instruct.json").read_text())
MOE = _SHAPE | {"model_type": "qwen3_moe", "norm_topk_prob": True}
DENSE = _SHAPE | {"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288}
DENSE |= {"num_key_value_heads": 8, "num_hidden_layers": 36}  # As Qwen3-8B.
SHAPES = {
    "short_prefix": Workload(prefix=1300),
    "prefix_4k": Workload(prefix=4096),
    "long_prefix": Workload(prefix=7600),
    "one_segment": Workload(window=262144, episodes=4),
    "ten_segments": Workload(episodes=2, stretch=2),
}
ON_GPU = {
    "16k": (MOE, Workload()),
    "256k": (MOE, Workload(window=262144, episodes=4, stretch=3)),
    "dense": (DENSE, Workload()),
    **{name: (MOE, workload) for name, workload in SHAPES.items()},
}
ON_CPU = {"cpu": Workload()}
ON_CPU |= {f"cpu_{name}": replace(workload, episodes=2) for name, workload in SHAPES.items()}
GRADIENTS = {"gradient": MOE, "gradient_dense": DENSE}
CASES = [*GRADIENTS, *ON_GPU, *ON_CPU]
PASS_TOKENS = 32768  # The default of learner.micro_batch_tokens.
_DEPTHS, _CPU_SHRINK = (2, 4), 32
_PEAKS = {"H100 PCIe": 756e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}  # Dense bf16.
type Work = Callable[[Batch], object]
type Side = Callable[[Any], Work]


def measure(cases: Sequence[str]) -> Iterator[Line]:
    for case in cases:
        if case in ON_CPU:
            yield _on_cpu(case)
        elif not torch.cuda.is_available():
            print(f"{case}: not measured, as it needs a GPU", file=sys.stderr)
        elif case in GRADIENTS:
            workload = Workload(episodes=4, shrink=4)
            yield from check_gradient(GRADIENTS[case], workload, torch.device("cuda"))
        else:
            yield from extrapolate(case, *ON_GPU[case], torch.device("cuda"))


def stock(model: Any, switches: bool = False) -> Work:
    """Full checkpointing, and one unpadded row for each segment."""
    on_gpu = model.device.type == "cuda" and model.dtype == torch.bfloat16
    kernel = SDPBackend.CUDNN_ATTENTION if switches and on_gpu else SDPBackend.FLASH_ATTENTION
    if model.config.model_type == "qwen3_moe":
        model.set_experts_implementation("grouped_mm" if switches else "eager")
    if switches:
        compile_layers(model)

    def work(batch: Batch) -> None:
        for row in batch.samples:
            ids = torch.tensor([row.ids], device=model.device)
            weights = row.advantage * torch.tensor(row.loss_mask[1:], device=model.device)
            # Whole logits of the longest rows fit on no GPU, so there it keeps the trained ones.
            at = weights.nonzero()[:, 0] if len(row.ids) > PASS_TOKENS else None
            with sdpa_kernel(kernel):
                logits = model(ids, use_cache=False, logits_to_keep=0 if at is None else at).logits
                kept = slice(len(weights)) if at is None else at
                logits = logits[0, :-1] if at is None else logits[0]
                losses = cross_entropy(logits.float(), ids[0, 1:][kept], reduction="none")
                del logits
                ((losses * weights[kept]).sum() / batch.tokens).backward()

    return work


def ours(model: Any, part: float = 1, tokens: int = PASS_TOKENS, **switches: bool) -> Work:
    """`part` is how much of the full depth the model has, and so of the memory to keep."""
    route = speed_up(model, model.device, **switches)
    print(route.description, file=sys.stderr)
    step = UpdateStep(model, replace(route, kept_bytes=part * route.kept_bytes), model.device)
    return lambda batch: step.accumulate(route.share_out(batch, tokens)[0], batch)


def _on_cpu(case: str) -> Line:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
    model.activation_checkpointing_enable()
    batch = make_batch(replace(ON_CPU[case], shrink=_CPU_SHRINK), model.config.vocab_size)
    seconds, gradients = [], []
    for side in (ours, stock):
        work = side(own := copy.deepcopy(model))
        work(replace(batch, samples=batch.samples[-1:]))
        seconds.append(_time(own, work, batch))
        gradients.append(_gradient(own))
    return line(case, *seconds, gradient_error=_error(*gradients), **_describe(batch))


class _Cost(NamedTuple):
    seconds: float
    gigabytes: float


def extrapolate(
    case: str, shape: dict[str, Any], workload: Workload, device: torch.device
) -> Iterator[Line]:
    """Our defaults against the first peer, then our switches against both peers."""
    batch, layers = make_batch(workload, shape["vocab_size"]), shape["num_hidden_layers"]

    def cost(side: Callable[..., Work]) -> _Cost:
        first, second = (
            _cost(_model(shape, depth, device), partial(side, part=depth / layers), batch)
            for depth in _DEPTHS
        )
        more = (layers - _DEPTHS[0]) / (_DEPTHS[1] - _DEPTHS[0])
        return _Cost(*(a + more * (b - a) for a, b in zip(first, second, strict=True)))

    def compare(name: str, our: _Cost, peer: _Cost) -> Line:
        gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else "none"
        peak = next((peak for model, peak in _PEAKS.items() if model in gpu), None)
        share = peak and _useful_operations(shape, batch) / our.seconds / peak
        memory = {"activations_gb": our.gigabytes, "peer_activations_gb": peer.gigabytes}
        about = {"gpu": gpu, "layers": f"{layers}, extrapolated from {_DEPTHS}", **_describe(batch)}
        return line(name, our.seconds, peer.seconds, **memory, share_of_peak=share, **about)

    first_peer = cost(lambda model, part: stock(model))
    yield compare(f"{case}_defaults", cost(ours), first_peer)
    fastest = cost(partial(ours, tokens=2 * PASS_TOKENS, gpu_kernels=True, compiled=True))
    yield compare(case, fastest, first_peer)
    yield compare(f"{case}_tuned_peer", fastest, cost(lambda model, part: stock(model, True)))


def check_gradient(
    shape: dict[str, Any], workload: Workload, device: torch.device
) -> Iterator[Line]:
    """Each route's distance in bf16 from the plain path in float32. `peer` is the plain path's."""
    batch = make_batch(workload, shape["vocab_size"])

    def gradient(dtype: torch.dtype, **switches: bool) -> list[torch.Tensor]:
        model = _model(shape, _DEPTHS[0], device)
        if dtype == torch.float32:  # A cast to bf16 would also round the rotary frequencies.
            model.float()
        ours(model, **switches)(batch)
        return _gradient(model)

    exact = gradient(torch.float32, packing=False)
    plain = _error(gradient(torch.bfloat16, packing=False), exact)
    for switches in ([], ["gpu_kernels"], ["gpu_kernels", "compiled"]):
        error = _error(gradient(torch.bfloat16, **dict.fromkeys(switches, True)), exact)
        yield line("_".join(["gradient", *switches]), error, plain)
        if not error <= 1.5 * plain:
            raise SystemExit("this route's gradient is off by more than bf16 explains")


def _model(shape: dict[str, Any], depth: int, device: torch.device) -> Any:
    gc.collect()
    torch.compiler.reset()
    torch.manual_seed(0)
    shallow: dict[str, Any] = shape | {"num_hidden_layers": depth}
    config = AutoConfig.for_model(**shallow)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    model.activation_checkpointing_enable()
    return model


def _cost(model: Any, side: Side, batch: Batch) -> _Cost:
    """Of a second update, when compiling is over. Memory is the peak over weights and gradients."""
    work = side(model)
    work(batch)
    if model.device.type != "cuda":
        return _Cost(_time(model, work, batch), 0)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return _Cost(_time(model, work, batch), (torch.cuda.max_memory_allocated() - before) / 2**30)


def _time(model: Any, work: Work, batch: Batch) -> float:
    model.zero_grad(set_to_none=False)
    synchronize = torch.get_device_module(model.device).synchronize
    synchronize()
    began = time.perf_counter()
    work(batch)
    synchronize()
    return time.perf_counter() - began


def _gradient(model: Any) -> list[torch.Tensor]:
    return [weight.grad.float() for weight in model.parameters()]


def _error(found: Sequence[torch.Tensor], exact: Sequence[torch.Tensor]) -> float:
    errors = torch.stack([(a - b).norm() for a, b in zip(found, exact, strict=True)])
    return float(errors.norm() / torch.stack([part.norm() for part in exact]).norm())


def _describe(batch: Batch) -> Line:
    tokens = sum(len(row.ids) for row in batch.samples)
    return {"segments": len(batch.samples), "tokens": tokens, "trained": batch.tokens / tokens}


def _useful_operations(shape: dict[str, Any], batch: Batch) -> float:
    """What the gradient needs: each distinct token once, with no recomputation."""
    hidden, heads = shape["hidden_size"], shape["num_attention_heads"] * shape["head_dim"]
    inner = shape["intermediate_size"]
    if shape["model_type"] == "qwen3_moe":
        inner = shape["num_experts_per_tok"] * shape["moe_intermediate_size"]
    weights = hidden * (
        2 * heads + 2 * shape["num_key_value_heads"] * shape["head_dim"] + 3 * inner
    )
    rows = sorted(batch.samples, key=lambda row: row.ids)
    positions = pack(rows, torch.device("cpu")).positions
    layer = 6 * weights * positions.numel() + 12 * heads * int(positions.sum())
    return float(
        shape["num_hidden_layers"] * layer + 6 * hidden * shape["vocab_size"] * batch.tokens
    )
