"""What the GRPO loop talks to, and the runtime that keeps it all in this process."""

import time
from typing import Protocol

from autocompact.config import Config
from autocompact.episode import Episode
from autocompact.formats.load import load_format
from autocompact.models import load_model
from autocompact.policies.local import LocalSampler
from autocompact.policies.tokens import Piece, Request, TokenPolicy
from autocompact.runner.runner import Attempt, Runner
from autocompact.train.learner import Learner, LocalLearner
from autocompact.train.lora import merged_weights


class Runtime(Protocol):
    @property
    def learner(self) -> Learner: ...

    async def run(self, attempt: Attempt) -> Episode: ...

    async def sample(self, request: Request) -> Piece: ...

    def metrics(self) -> dict[str, float | None]:
        """About the sampler, since the last call."""

    async def publish(self, version: int) -> None:
        """Give the learner's weights to the sampler. Replies under way go on with them."""

    async def close(self) -> None: ...


class LocalRuntime:
    def __init__(self, config: Config) -> None:
        reference = load_model(config, "learner") if config.grpo.kl else None
        self.learner = LocalLearner(
            load_model(config, "learner"), config.learner, config.seed, reference
        )
        self._sampler = LocalSampler(load_model(config, "sampler"), config.policy)
        policy = TokenPolicy(load_format(config.policy), self._sampler, config.policy)
        self._runner = Runner(config, policy)
        self._measured = time.monotonic()

    async def run(self, attempt: Attempt) -> Episode:
        return await self._runner.run(attempt)

    async def sample(self, request: Request) -> Piece:
        return await self._sampler.sample(request)

    def metrics(self) -> dict[str, float | None]:
        since, self._measured = self._measured, time.monotonic()
        busy, self._sampler.busy_seconds = self._sampler.busy_seconds, 0.0
        return {"sampler_idle": max(0.0, 1 - busy / (self._measured - since))}

    async def publish(self, version: int) -> None:
        await self._sampler.load(dict(merged_weights(self.learner.model)), version)

    async def close(self) -> None:
        await self._sampler.close()
