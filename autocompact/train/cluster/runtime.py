"""GRPO on Ray: learners and replicas on GPUs of their own, episodes in actors on any node."""

import asyncio

from verl.checkpoint_engine import CheckpointEngineManager
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.llm_server import LLMServerManager

from autocompact.config import Config
from autocompact.episode import Episode
from autocompact.runner.runner import Attempt
from autocompact.runner.workers import EpisodeWorkers
from autocompact.train.cluster.learner import RayLearner
from autocompact.train.cluster.sampler import VerlSampler, verl_config


class RayRuntime:
    def __init__(self, config: Config) -> None:
        settings = verl_config(config)
        transport = omega_conf_to_dataclass(settings.actor_rollout_ref.rollout.checkpoint_engine)
        self.learner = RayLearner(config)
        self.learner.workers.connect(transport)
        self._servers = LLMServerManager.create(config=settings)
        replicas = self._servers.get_replicas()
        self._sync = CheckpointEngineManager(transport, self.learner.workers, replicas)
        self._workers = EpisodeWorkers(config, VerlSampler(self._servers.get_client()))

    async def run(self, attempt: Attempt) -> Episode:
        return await self._workers.run(attempt)

    async def publish(self, version: int) -> None:
        await asyncio.to_thread(self._sync.update_weights, version)  # It would block the loop.

    async def close(self) -> None:
        self._workers.close()
