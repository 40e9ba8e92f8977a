"""The GRPO loop's interface to the learner, the sampler and the rollouts, and its local form."""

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
    """Holds a GRPO run's learner and sampler, and runs its episodes.

    `LocalRuntime` does so in this process, and `cluster/runtime.py` does so on Ray.
    """

    @property
    def learner(self) -> Learner:
        """The learner, which holds the weights that are trained."""

    async def run(self, attempt: Attempt) -> Episode:
        """Run one episode with the sampler's weights, and return it with its grade, if any."""

    async def sample(self, request: Request) -> Generation:
        """Return one generation from the sampler, outside any episode."""

    def metrics(self) -> dict[str, float | None]:
        """Return the sampler's metrics for the time since the last call."""

    async def publish(self, version: int) -> None:
        """Give the learner's weights to the sampler. Replies under way go on with them."""

    async def close(self) -> None:
        """Stop the sampler and free the runtime's resources."""


class LocalRuntime:
    """Runs everything in this process, with separate models for the learner and the sampler."""

    def __init__(self, config: RolloutConfig, learner: LearnerSetup, mode: Mode) -> None:
        self.learner = LocalLearner.load(learner)
        self._sampler = LocalSampler(load_model(learner.model, "sampler"), config.policy)
        policy = TokenPolicy(load_format(config.policy), self._sampler, config.policy)
        self._runner = Runner(config, policy, mode=mode)
        self._measured = time.monotonic()

    async def run(self, attempt: Attempt) -> Episode:
        """Run the episode with this process's runner."""
        return await self._runner.run(attempt)

    async def sample(self, request: Request) -> Generation:
        """Return one generation from the local sampler."""
        return await self._sampler.sample(request)

    def metrics(self) -> dict[str, float | None]:
        """Return the share of the time since the last call in which the sampler was idle."""
        since, self._measured = self._measured, time.monotonic()
        busy, self._sampler.busy_seconds = self._sampler.busy_seconds, 0.0
        return {"sampler_idle": max(0.0, 1 - busy / (self._measured - since))}

    async def publish(self, version: int) -> None:
        """Copy the learner's weights into the sampler, with any adapters merged in."""
        await self._sampler.load(dict(merged_weights(self.learner.model)), version)

    async def close(self) -> None:
        """Stop the local sampler."""
        await self._sampler.close()
