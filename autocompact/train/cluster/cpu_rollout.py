"""Stand-ins for vLLM and NCCL behind verl's own interfaces, to rehearse a run without GPUs."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from types import SimpleNamespace
from typing import Any

import ray
import torch
from ray.util.queue import Queue
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry
from verl.workers.rollout import base
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry, TokenOutput

Weights = dict[str, torch.Tensor]


class CpuServer:
    """The local sampler, with the methods that verl calls on a vLLM server."""

    def __init__(self, path: str) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        from autocompact.config import PolicyConfig
        from autocompact.policies.local import LocalSampler

        # Like a real replica it starts with dummy weights, so a missed sync shows.
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(path)).float()
        self._sampler = LocalSampler(model, PolicyConfig())
        self._admitting = asyncio.Event()
        cache = SimpleNamespace(num_gpu_blocks=PolicyConfig().cache_tokens, block_size=1)
        self.engine = SimpleNamespace(
            errored=False, vllm_config=SimpleNamespace(cache_config=cache)
        )

    async def generate(
        self, request_id: str, prompt_ids: list[int], sampling_params: dict[str, Any], **_: Any
    ) -> TokenOutput:
        from autocompact.policies.tokens import Request

        await self._admitting.wait()
        keys = "max_tokens", "seed", "stop_token_ids", "temperature", "top_p"
        # verl gives each request a new id, and vLLM finds its cache by content.
        request = Request(str(prompt_ids[:16]), prompt_ids, *(sampling_params[key] for key in keys))
        piece = await self._sampler.sample(request)
        whole = piece.ids[-1] in request.stop_ids or len(piece.ids) == request.max_tokens
        return TokenOutput(
            token_ids=piece.ids,
            log_probs=piece.logprobs,
            stop_reason="completed" if whole else "aborted",
            extra_fields={"global_steps": piece.version, "num_cached_tokens": piece.cached},
        )

    async def load(self, weights: Weights, version: int) -> None:
        """Experts arrive one by one, under the names that vLLM reads."""
        for name, parameter in self._sampler.model.named_parameters():
            if name not in weights:
                layer, _, fused = name.rpartition(".")
                parts = fused.removesuffix("_proj").split("_")
                experts = [
                    torch.cat([weights[f"{layer}.{expert}.{part}_proj.weight"] for part in parts])
                    for expert in range(len(parameter))
                ]
                weights[name] = torch.stack(experts)
        await self._sampler.load(weights, version)

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        self._admitting.clear()

    async def resume_generation(self) -> None:
        self._admitting.set()

    async def release_kv_cache(self) -> None:
        """`load` clears the cache."""

    resume_kv_cache = release_kv_cache


def _server_name(replica_rank: int) -> str:
    return f"cpu_server_{replica_rank}"


class CpuReplica(RolloutReplica):  # type: ignore[misc]
    async def launch_servers(self) -> None:
        self._server_address = _server_name(self.replica_rank)
        actor: Any = ray.remote(CpuServer).options(name=self._server_address, num_cpus=0)
        self._server_handle = actor.remote(self.model_config.path)
        self.servers = [self._server_handle]
        await self._server_handle.release_kv_cache.remote()  # Until it has started.


class CpuAdapter(base.BaseRollout):  # type: ignore[misc]
    def __init__(self, replica_rank: int, **settings: Any) -> None:
        super().__init__(**settings)
        self.replica_rank = replica_rank

    async def update_weights(self, weights: Any, global_steps: int, **_: Any) -> None:
        received = {name: tensor async for name, tensor in weights}
        await ray.get_actor(_server_name(self.replica_rank)).load.remote(received, global_steps)

    async def resume(self, tags: list[str]) -> None:
        """There is no device memory to take back."""

    async def release(self) -> None:
        """There is no device memory to free."""


@CheckpointEngineRegistry.register("object_store")
class ObjectStoreTransport(CheckpointEngine):  # type: ignore[misc]
    """The first learner rank owns a queue, and puts one copy in it for each receiver."""

    def __init__(self, bucket_size: int, is_master: bool = False) -> None:
        self._owned = Queue(actor_options={"num_cpus": 0}) if is_master else None

    def prepare(self) -> Queue | None:
        return self._owned

    @classmethod
    def build_topology(cls, senders: int, receivers: int, prepared: list[Any]) -> tuple[Any, ...]:
        return tuple(
            {"queue": [prepared[0]] * size, "receivers": [receivers] * size}
            for size in (senders, receivers)
        )

    def init_process_group(self, queue: Queue, receivers: int) -> None:
        self._queue, self._receivers = queue, receivers

    async def send_weights(self, weights: Iterable[Any], global_steps: int | None = None) -> None:
        whole = {name: tensor.clone() for name, tensor in weights}
        if self._owned is not None:
            for _ in range(self._receivers):
                await self._queue.put_async(whole)

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[Any]:
        for named in (await self._queue.get_async()).items():
            yield named

    def finalize(self) -> None:
        """The queue serves every sync."""


RolloutReplicaRegistry.register("cpu", lambda: CpuReplica)
base._ROLLOUT_REGISTRY["cpu", "async"] = f"{__name__}.CpuAdapter"  # verl has no public way.
