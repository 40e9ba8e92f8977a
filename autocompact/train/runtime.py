"""What the GRPO loop talks to, and the runtime that keeps it all in this process."""

from typing import Protocol

from autocompact.config import Config
from autocompact.episode import Episode
from autocompact.formats.load import load_format
from autocompact.models import load_model
from autocompact.policies.local import LocalSampler
from autocompact.policies.tokens import TokenPolicy
from autocompact.runner.runner import Attempt, Runner
from autocompact.train.learner import Learner, LocalLearner
from autocompact.train.lora import merged_weights


class Runtime(Protocol):
    @property
    def learner(self) -> Learner: ...

    async def run(self, attempt: Attempt) -> Episode: ...

    async def publish(self, version: int) -> None:
        """Give the learner's weights to the sampler. Replies under way go on with them."""

    async def close(self) -> None: ...


class LocalRuntime:
    def __init__(self, config: Config) -> None:
        self.learner = LocalLearner(load_model(config, "learner"), config.learner, config.seed)
        self._sampler = LocalSampler(load_model(config, "sampler"), config.policy)
        policy = TokenPolicy(load_format(config.policy), self._sampler, config.policy)
        self._runner = Runner(config, policy)

    async def run(self, attempt: Attempt) -> Episode:
        return await self._runner.run(attempt)

    async def publish(self, version: int) -> None:
        await self._sampler.load(dict(merged_weights(self.learner.model)), version)

    async def close(self) -> None:
        await self._sampler.close()
