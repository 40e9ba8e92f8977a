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

_EMPTY_PIECES = 50  # In a row, before the sampler counts as stalled.


@dataclass(frozen=True)
class Request:
    session: str  # Requests of one session share a prefix, so they go to one cache.
    prompt: list[int]  # On loan: it changes once the sampler has answered.
    max_tokens: int
    seed: int
    stop_ids: list[int]
    temperature: float
    top_p: float

    def vllm_fields(self) -> dict[str, Any]:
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
    version: int = 0
    seconds: float = 0.0
    cached: int | None = None


class Sampler(Protocol):
    async def sample(self, request: Request) -> Generation: ...

    async def close(self) -> None: ...


@dataclass(frozen=True)
class TokenPolicy:
    chat: ChatFormat
    sampler: Sampler
    config: PolicyConfig

    @property
    def vocabulary(self) -> str:
        return self.chat.vocabulary

    def session(self, episode: Episode) -> TokenSession:
        return TokenSession(self, episode)

    async def close(self) -> None:
        await self.sampler.close()


class TokenSession:
    def __init__(self, policy: TokenPolicy, episode: Episode) -> None:
        self._policy, self._chat, self._episode = policy, policy.chat, episode
        self.counter = ContextEncoder(policy.chat, episode.start.tools)
        self._latest: tuple[list[Message], Message] | None = None  # A context, and its reply.

    def adopt(self, correction: Message) -> Message:
        return structs.replace(correction, ids=self._chat.reply(correction))

    def given(self, context: Sequence[Message], message: Message) -> Reply:
        message, prompt = self.adopt(message), self.counter.lend(context)
        known = self._known_tokens(context, prompt)
        usage = Usage(len(prompt), len(message.ids or ()))
        return Reply(message, "stop", usage, 0.0, bool(known), prompt[known:])

    async def reply(
        self, context: Sequence[Message], purpose: Purpose, max_tokens: int, seed: int
    ) -> Reply:
        config, prompt, stops = self._policy.config, self.counter.lend(context), self._chat.stop_ids
        sampling = config.sampling_temperature, config.top_p or 1.0
        request = Request(self._episode.start.id, prompt, max_tokens, seed, stops, *sampling)
        pieces = await self._sample_whole(request)
        ids = self._chat.shared([token for piece in pieces for token in piece.ids])
        finish: Finish = "stop" if ids[-1] in stops else "length"
        message = structs.replace(
            self._chat.read(ids, self._episode.start.tools),
            ids=ids,
            logprobs=[value for piece in pieces for value in piece.logprobs],
            versions=[piece.version for piece in pieces for _ in piece.ids],
        )
        usage = Usage(len(prompt), len(ids), pieces[0].cached)
        seconds = sum(piece.seconds for piece in pieces)
        known = self._known_tokens(context, prompt)
        self._latest = [*context], message
        return Reply(message, finish, usage, seconds, bool(known), prompt[known:])

    async def _sample_whole(self, request: Request) -> list[Generation]:
        """An interrupted reply goes on where it stopped, with the tokens that it has left."""
        pieces: list[Generation] = []
        empty, timeout = 0, self._policy.config.timeout
        while empty < _EMPTY_PIECES:
            try:
                async with asyncio.timeout(timeout):
                    piece = await self._policy.sampler.sample(request)
            except TimeoutError:
                raise InfrastructureError(f"the sampler was silent for {timeout:g} s") from None
            made = len(piece.ids)
            if made != len(piece.logprobs) or made > request.max_tokens:
                raise InfrastructureError("the sampler's ids and log-probabilities do not add up")
            pieces.append(piece)
            if made == request.max_tokens or (made and piece.ids[-1] in request.stop_ids):
                return pieces
            empty = 0 if made else empty + 1
            request = replace(
                request,
                prompt=request.prompt + piece.ids,
                max_tokens=request.max_tokens - made,
                seed=request.seed + made,
            )
        raise InfrastructureError("the sampler keeps returning no tokens")

    def _known_tokens(self, context: Sequence[Message], prompt: list[int]) -> int:
        """The length of the segment so far, if the prompt extends it, and else 0."""
        if self._latest and self._episode.exchanges:
            (asked, answer), last = self._latest, self._episode.exchanges[-1]
            if last.reply is answer and begins_with(context, [*asked, answer]):
                return last.call.usage.input + last.call.usage.output
        known = self._segment_so_far()
        return len(known) if prompt[: len(known)] == known else 0

    def _segment_so_far(self) -> list[int]:
        exchanges = [e for e in self._episode.exchanges if e.call.purpose != "compress"]
        first = max((i for i, e in enumerate(exchanges) if not e.call.extends), default=0)
        ids: list[int] = []
        for exchange in exchanges[first:]:
            ids += exchange.call.prompt_ids or ()
            ids += exchange.reply.ids or ()
        return ids
