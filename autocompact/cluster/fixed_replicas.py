"""Copies of a model with fixed weights on the cluster's GPUs, reached through Ray alone.

There are two kinds of replicas on purpose. These serve fixed weights with any back end (`vllm` or
`local`), and need no verl. Those in `replicas.py` serve GRPO's changing weights, under verl.
"""

from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayActorError

from autocompact.cluster.connection import own_errors, within
from autocompact.config import RolloutConfig
from autocompact.errors import Interrupted
from autocompact.models.load import load_sampler
from autocompact.models.tokens import Generation, Request, Sampler
from autocompact.utils.hashing import derive_seed


class Replica:
    """A Ray actor that holds one copy of the model."""

    _sampler: Sampler

    async def start(self, config: RolloutConfig) -> None:
        """Load the sampler of the policy's back end."""
        self._sampler = load_sampler(config)

    async def sample(self, request: Request) -> Generation:
        """Return one generation from this copy."""
        return await self._sampler.sample(request)

    async def close(self) -> None:
        """Stop the sampler."""
        await self._sampler.close()


class FixedReplicas:
    """A sampler that spreads episodes over the replicas. It can be passed to any actor."""

    def __init__(self, config: RolloutConfig) -> None:
        cluster = config.cluster
        each = cluster.tensor_parallel if config.policy.backend == "vllm" else 1
        actor: Any = ray.remote(Replica).options(num_gpus=each, max_concurrency=1_000_000)
        count = cluster.sampler_nodes * cluster.sampler_gpus // each
        self._replicas = [actor.remote() for _ in range(count)]
        started = [replica.start.remote(config) for replica in self._replicas]
        within(cluster.timeout, "starting the replicas", lambda: ray.get(started))

    async def sample(self, request: Request) -> Generation:
        """Sample from the episode's replica, which is always the same, for its prefix cache."""
        replica = self._replicas[derive_seed(request.session) % len(self._replicas)]
        try:
            with own_errors():
                generation: Generation = await replica.sample.remote(request)
        except RayActorError as error:
            raise Interrupted(f"a replica died: {error}") from None
        return generation

    async def close(self) -> None:
        """Stop every replica, and free its GPUs."""
        for replica in self._replicas:
            with suppress(RayActorError):
                await replica.close.remote()
            ray.kill(replica)
