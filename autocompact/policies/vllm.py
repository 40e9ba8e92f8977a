"""A running vLLM server, through its completions route: token ids in, token ids out."""

from msgspec import Struct

from autocompact.config import PolicyConfig
from autocompact.errors import UserError
from autocompact.policies.base import WindowExceeded
from autocompact.policies.endpoint import Endpoint
from autocompact.policies.tokens import Piece, Request


class _Logprobs(Struct):
    token_logprobs: list[float]


class _Choice(Struct):
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None


class VllmSampler:
    def __init__(self, config: PolicyConfig, key: str | None = None) -> None:
        self._endpoint = Endpoint(config, key)

    async def sample(self, request: Request) -> Piece:
        body = {"prompt": request.prompt, "logprobs": 0, "return_token_ids": True}
        try:
            choice, usage, seconds = await self._endpoint.complete(
                "/completions", body | request.vllm_fields(), _Choice
            )
        except WindowExceeded as error:
            raise UserError(f"context.window is larger than the server's: {error}") from None
        if choice.token_ids is None:
            raise UserError("the server returns no token ids: use policy.backend=chat for it")
        logprobs = choice.logprobs.token_logprobs if choice.logprobs else []
        return Piece(choice.token_ids, logprobs, 0, seconds, usage.cached if usage else None)

    async def close(self) -> None:
        await self._endpoint.close()
