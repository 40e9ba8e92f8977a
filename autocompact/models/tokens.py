"""A policy over any sampler that takes token ids and gives back ids and log-probabilities."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from msgspec import structs

from autocompact.config import PolicyConfig
from autocompact.episode import Episode, Finish, Message, Purpose, Usage, begins_with
from autocompact.errors import InfrastructureError
from autocompact.models.base import Reply
from autocompact.models.formats.chat import ChatFormat
from autocompact.models.formats.encoder import ContextEncoder
from autocompact.models.request import NEUTRAL

_EMPTY_GENERATIONS = 50  # After this many in a row, the sampler counts as stalled.


@dataclass(frozen=True)
class Request:
    """A request for a sampler to continue a prompt of token ids."""

    session: str  # Requests of one session share a prefix, so they go to one cache.
    prompt: list[int]  # The caller changes this list after the answer, so copy it to keep it.
    max_tokens: int
    seed: int
    stop_ids: list[int]
    temperature: float
    top_p: float

    def vllm_fields(self) -> dict[str, Any]:
        """Return the sampling parameters under vLLM's names."""
        return {
            "max_tokens": self.max_tokens,
            "seed": self.seed,
            "stop_token_ids": self.stop_ids,
            "temperature": self.temperature,
            "top_p": self.top_p,
            **NEUTRAL,
        }


@dataclass(frozen=True)
class Generation:
    """A reply, or as much of it as was sampled before an interruption."""

    ids: list[int]
    logprobs: list[float]
    version: int = 0  # The version of the weights that sampled the tokens.
    seconds: float = 0.0
    cached: int | None = None  # The prompt tokens that hit the prefix cache, if that is known.


class Sampler(Protocol):
    """Continues prompts of token ids, and gives the log-probability of each new token."""

    async def sample(self, request: Request) -> Generation:
        """Return new tokens for the prompt. If they stop early, the caller asks for the rest."""

    async def close(self) -> None:
        """Release the sampler's connections, threads and processes."""


@dataclass(frozen=True)
class TokenPolicy:
    """A policy that renders messages as token ids, and records exactly the ids that it samples."""

    chat: ChatFormat
    sampler: Sampler
    config: PolicyConfig

    @property
    def vocabulary(self) -> str:
        """A hash of the tokenizer and the chat template."""
        return self.chat.vocabulary

    def session(self, episode: Episode) -> TokenSession:
        """Return a session that encodes this episode's contexts incrementally."""
        return TokenSession(self, episode)

    async def close(self) -> None:
        """Close the sampler."""
        await self.sampler.close()


class TokenSession:
    """One episode's requests to a sampler of token ids."""

    def __init__(self, policy: TokenPolicy, episode: Episode) -> None:
        self._policy, self._chat, self._episode = policy, policy.chat, episode
        self.counter = ContextEncoder(policy.chat, episode.start.tools)
        self._latest: tuple[list[Message], Message] | None = None  # A context, and its reply.

    def adopt(self, correction: Message) -> Message:
        """Return the correction with the token ids that the chat template gives it."""
        return structs.replace(correction, ids=self._chat.reply(correction))

    def given(self, context: Sequence[Message], message: Message) -> Reply:
        """Return the message as a reply, with its own and its prompt's token ids."""
        message, prompt = self.adopt(message), self.counter.lend(context)
        known = self._known_tokens(context, prompt)
        usage = Usage(len(prompt), len(message.ids or ()))
        return Reply(message, "stop", usage, 0.0, bool(known), prompt[known:])

    async def reply(
        self, context: Sequence[Message], purpose: Purpose, max_tokens: int, seed: int
    ) -> Reply:
        """Sample a reply, and keep its token ids, log-probabilities and weight versions."""
        config, prompt, stops = self._policy.config, self.counter.lend(context), self._chat.stop_ids
        sampling = config.sampling_temperature, config.top_p or 1.0
        request = Request(self._episode.start.id, prompt, max_tokens, seed, stops, *sampling)
        generations = await self._sample_whole(request)
        ids = self._chat.shared([token for generation in generations for token in generation.ids])
        finish: Finish = "stop" if ids[-1] in stops else "length"
        message = structs.replace(
            self._chat.read(ids, self._episode.start.tools),
            ids=ids,
            logprobs=[value for generation in generations for value in generation.logprobs],
            versions=[generation.version for generation in generations for _ in generation.ids],
        )
        usage = Usage(len(prompt), len(ids), generations[0].cached)
        seconds = sum(generation.seconds for generation in generations)
        known = self._known_tokens(context, prompt)
        self._latest = [*context], message
        return Reply(message, finish, usage, seconds, bool(known), prompt[known:])

    async def _sample_whole(self, request: Request) -> list[Generation]:
        """Sample until the reply is complete, continuing it after each interruption."""
        generations: list[Generation] = []
        empty, timeout = 0, self._policy.config.timeout
        while empty < _EMPTY_GENERATIONS:
            try:
                async with asyncio.timeout(timeout):
                    generation = await self._policy.sampler.sample(request)
            except TimeoutError:
                raise InfrastructureError(f"the sampler was silent for {timeout:g} s") from None
            made = len(generation.ids)
            if made != len(generation.logprobs) or made > request.max_tokens:
                raise InfrastructureError("the sampler's ids and log-probabilities do not add up")
            generations.append(generation)
            if made == request.max_tokens or (made and generation.ids[-1] in request.stop_ids):
                return generations
            empty = 0 if made else empty + 1
            request = replace(
                request,
                prompt=request.prompt + generation.ids,
                max_tokens=request.max_tokens - made,
                seed=request.seed + made,
            )
        raise InfrastructureError("the sampler keeps returning no tokens")

    def _known_tokens(self, context: Sequence[Message], prompt: list[int]) -> int:
        """Return the length of the current segment if the prompt extends it, and otherwise 0."""
        if self._latest and self._episode.exchanges:
            (asked, answer), last = self._latest, self._episode.exchanges[-1]
            if last.reply is answer and begins_with(context, [*asked, answer]):
                return last.call.usage.input + last.call.usage.output
        known = self._segment_so_far()
        return len(known) if prompt[: len(known)] == known else 0

    def _segment_so_far(self) -> list[int]:
        """Return the token ids of the current segment, from the episode's record."""
        exchanges = [e for e in self._episode.exchanges if e.call.purpose != "compress"]
        first = max((i for i, e in enumerate(exchanges) if not e.call.extends), default=0)
        ids: list[int] = []
        for exchange in exchanges[first:]:
            ids += exchange.call.prompt_ids or ()
            ids += exchange.reply.ids or ()
        return ids
