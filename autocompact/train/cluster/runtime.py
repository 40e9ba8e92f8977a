"""GRPO on Ray: learners and replicas on GPUs of their own, episodes in actors on any node."""

import asyncio
from typing import Any

import ray
from ray.exceptions import RayActorError
from verl.checkpoint_engine import CheckpointEngineManager
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.llm_server import LLMServerManager

from autocompact.config import Config
from autocompact.episode import Episode
from autocompact.errors import UserError
from autocompact.formats.load import load_format
from autocompact.policies.tokens import TokenPolicy
from autocompact.runner.runner import Attempt, Runner
from autocompact.train.cluster.learner import RayLearner
from autocompact.train.cluster.sampler import VerlSampler, verl_config


class EpisodeWorker:
    def __init__(self, config: Config, client: Any) -> None:
        policy = TokenPolicy(load_format(config.policy), VerlSampler(client), config.policy)
        self._runner = Runner(config, policy)

    async def run(self, attempt: Attempt) -> Episode:
        return await self._runner.run(attempt)


class RayRuntime:
    def __init__(self, config: Config) -> None:
        settings = verl_config(config)
        transport = omega_conf_to_dataclass(settings.actor_rollout_ref.rollout.checkpoint_engine)
        self.learner = RayLearner(config)
        self.learner.workers.connect(transport)
        self._servers = LLMServerManager.create(config=settings)
        replicas = self._servers.get_replicas()
        self._sync = CheckpointEngineManager(transport, self.learner.workers, replicas)
        actor: Any = ray.remote(EpisodeWorker).options(scheduling_strategy="SPREAD", num_cpus=1)
        self._workers = [
            actor.remote(config, self._servers.get_client())
            for _ in range(config.cluster.episode_workers)
        ]

    async def run(self, attempt: Attempt) -> Episode:
        # A group stays on one worker, which grades its identical patches once.
        worker = self._workers[int(attempt.name) % len(self._workers)]
        try:
            episode: Episode = await worker.run.remote(attempt)
        except UserError as error:
            raise UserError(str(getattr(error, "cause", error))) from None
        except RayActorError as error:
            raise UserError(f"an episode worker died; submit again to resume: {error}") from None
        return episode

    async def publish(self, version: int) -> None:
        await asyncio.to_thread(self._sync.update_weights, version)  # It would block the loop.

    async def close(self) -> None:
        for worker in self._workers:
            ray.kill(worker)
