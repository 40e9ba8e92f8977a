"""GRPO on Ray: learners and replicas on GPUs of their own, episodes where there are sandboxes."""

import asyncio
import logging

from autocompact.cluster.learner import RayLearner
from autocompact.cluster.nodes import sandbox_nodes
from autocompact.cluster.replicas import ReplicaPool
from autocompact.cluster.sampler import VerlSampler
from autocompact.cluster.sizing import episodes_in_cache
from autocompact.cluster.workers import EpisodeWorkers
from autocompact.config import Mode, RolloutConfig
from autocompact.episode import Episode
from autocompact.models.tokens import Generation, Request
from autocompact.rollout.runner import Attempt
from autocompact.tasks.task import Task
from autocompact.trainer.learner import LearnerSetup

log = logging.getLogger(__name__)


class RayRuntime:
    def __init__(
        self, config: RolloutConfig, learner: LearnerSetup, mode: Mode, task: Task
    ) -> None:
        nodes = sandbox_nodes(config, task)
        self.learner = RayLearner(learner, config.cluster)
        self.pool = ReplicaPool(config, self.learner)
        self._sampler = VerlSampler(self.pool.client)
        self._workers = EpisodeWorkers(config, mode, nodes, self._sampler)
        # More would evict each other's prefixes, and every turn would be read anew.
        at_once = episodes_in_cache(config, self.pool.kv_tokens)
        log.info("the KV cache holds %d tokens: %d episodes at once", self.pool.kv_tokens, at_once)
        self._room = asyncio.Semaphore(at_once)
        self._watcher: asyncio.Task[None] | None = None

    async def run(self, attempt: Attempt) -> Episode:
        async with self._room:
            self._check_watcher()
            return await self._workers.run(attempt)

    async def sample(self, request: Request) -> Generation:
        return await self._sampler.sample(request)

    async def publish(self, version: int) -> None:
        self._check_watcher()
        await self.pool.publish(version)
        self._watcher = self._watcher or asyncio.create_task(self.pool.watch())

    def metrics(self) -> dict[str, float | None]:
        return {"sampler_idle": self.pool.idle_share(), "replicas": len(self.pool.replicas)}

    async def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        self._workers.close()
        self.pool.close()
        self.learner.close()

    def _check_watcher(self) -> None:
        if self._watcher and self._watcher.done():
            self._watcher.result()
