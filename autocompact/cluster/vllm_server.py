"""verl's vLLM server, closed to the network, and the verl classes that start it."""

import os
import secrets
from argparse import Namespace
from typing import Any

import ray
from verl.workers.rollout.llm_server import LLMServerManager
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer, vLLMReplica


class VllmServer(vLLMHttpServer):  # type: ignore[misc]
    """Serves one replica. Our requests reach it through Ray, so nobody needs its HTTP port."""

    _server_address: str

    async def run_server(self, args: Namespace) -> None:
        """Listen on loopback, behind a key that never leaves this replica."""
        os.environ["VLLM_API_KEY"] = secrets.token_hex()
        args.middleware = ["autocompact.models.vllm_middleware.autocompact_key.RequireKey"]
        node_address, self._server_address = self._server_address, "127.0.0.1"
        await super().run_server(args)
        # verl's router names a replica by address and port, and two nodes may pick one port.
        self._server_address = node_address

    def kv_tokens(self) -> int:
        """Return the size of the KV cache, or 0 if the engine's process has died."""
        cache = self.engine.vllm_config.cache_config
        return 0 if self.engine.errored else int(cache.num_gpu_blocks * cache.block_size)

    def _get_worker_extension_cls(self) -> str:
        return "autocompact.cluster.vllm_worker.WorkerExtension"


class VllmReplica(vLLMReplica):  # type: ignore[misc]
    """A verl replica that runs `VllmServer`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.server_class = ray.remote(VllmServer)


class VllmManager(LLMServerManager):  # type: ignore[misc]
    """A verl manager that starts `VllmReplica`s."""

    rollout_replica_class = VllmReplica
