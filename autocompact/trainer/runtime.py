"""What the GRPO loop talks to, and the runtime that keeps it all in this process."""

import time
from typing import Protocol

from autocompact.config import Mode, RolloutConfig
from autocompact.episode import Episode
from autocompact.models.formats.load import load_format
from autocompact.models.local import LocalSampler
from autocompact.models.tokens import Generation, Request, TokenPolicy
from autocompact.models.weights import load_model
from autocompact.rollout.runner import Attempt, Runner
from autocompact.trainer.learner import Learner, LearnerSetup, LocalLearner
from autocompact.trainer.lora import merged_weights


class Runtime(Protocol):
    @property
    def learner(self) -> Learner: ...

    async def run(self, attempt: Attempt) -> Episode: ...

    async def sample(self, request: Request) -> Generation: ...

    def metrics(self) -> dict[str, float | None]:
        """About the sampler, since the last call."""

    async def publish(self, version: int) -> None:
        """Give the learner's weights to the sampler. Replies under way go on with them."""

    async def close(self) -> None: ...


class LocalRuntime:
    def __init__(self, config: RolloutConfig, learner: LearnerSetup, mode: Mode) -> None:
        self.learner = LocalLearner.load(learner)
        self._sampler = LocalSampler(load_model(learner.model, "sampler"), config.policy)
        policy = TokenPolicy(load_format(config.policy), self._sampler, config.policy)
        self._runner = Runner(config, policy, mode=mode)
        self._measured = time.monotonic()

    async def run(self, attempt: Attempt) -> Episode:
        return await self._runner.run(attempt)

    async def sample(self, request: Request) -> Generation:
        return await self._sampler.sample(request)

    def metrics(self) -> dict[str, float | None]:
        since, self._measured = self._measured, time.monotonic()
        busy, self._sampler.busy_seconds = self._sampler.busy_seconds, 0.0
        return {"sampler_idle": max(0.0, 1 - busy / (self._measured - since))}

    async def publish(self, version: int) -> None:
        await self._sampler.load(dict(merged_weights(self.learner.model)), version)

    async def close(self) -> None:
        await self._sampler.close()
