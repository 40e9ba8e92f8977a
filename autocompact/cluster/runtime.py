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
    """GRPO's runtime on Ray, which joins the learner, the replicas and the episode workers."""

    def __init__(
        self, config: RolloutConfig, learner: LearnerSetup, mode: Mode, task: Task
    ) -> None:
        nodes = sandbox_nodes(config, task)
        self.learner = RayLearner(learner, config.cluster)
        self.pool = ReplicaPool(config, self.learner)
        self._sampler = VerlSampler(self.pool.client)
        self._workers = EpisodeWorkers(config, mode, nodes, self._sampler)
        # More episodes would evict each other's prefixes, and each turn would be prefilled again.
        at_once = episodes_in_cache(config, self.pool.kv_tokens)
        log.info("the KV cache holds %d tokens: %d episodes at once", self.pool.kv_tokens, at_once)
        self._room = asyncio.Semaphore(at_once)
        self._watcher: asyncio.Task[None] | None = None

    async def run(self, attempt: Attempt) -> Episode:
        """Run the episode on a worker, once the replicas' KV cache has room for it."""
        async with self._room:
            self._check_watcher()
            return await self._workers.run(attempt)

    async def sample(self, request: Request) -> Generation:
        """Return one generation from a replica."""
        return await self._sampler.sample(request)

    async def publish(self, version: int) -> None:
        """Send the learner's weights to the replicas, and from then on watch their health."""
        self._check_watcher()
        await self.pool.publish(version)
        self._watcher = self._watcher or asyncio.create_task(self.pool.watch())

    def metrics(self) -> dict[str, float | None]:
        """Return the replicas' idle share since the last call, and their number."""
        return {"sampler_idle": self.pool.idle_share(), "replicas": len(self.pool.replicas)}

    async def close(self) -> None:
        """Stop the workers, the replicas and the learner."""
        if self._watcher:
            self._watcher.cancel()
        self._workers.close()
        self.pool.close()
        self.learner.close()

    def _check_watcher(self) -> None:
        """Raise the error that ended the watch on the replicas, if it has ended."""
        if self._watcher and self._watcher.done():
            self._watcher.result()
