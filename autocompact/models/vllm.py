"""Samples token ids from a running vLLM server, through its completions route."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from autocompact.config import PolicyConfig
from autocompact.errors import InfrastructureError, UserError, WindowExceeded
from autocompact.models.completion import read_usage
from autocompact.models.endpoint import Endpoint
from autocompact.models.request import amended
from autocompact.models.tokens import Generation, Request


class _Logprobs(Struct):
    token_logprobs: list[float]


class _Choice(Struct):
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None


class _Answer(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]


class VllmSampler:
    """A sampler that sends token ids to the vLLM server at `policy.url`."""

    def __init__(self, config: PolicyConfig, role: str = "policy", key: str | None = None) -> None:
        self._config, self._endpoint = config, Endpoint(config, role, key)

    async def sample(self, request: Request) -> Generation:
        """Request a completion, with its token ids and log-probabilities."""
        body = {"model": self._config.model, "prompt": request.prompt, **request.vllm_fields()}
        body = amended(
            body | {"logprobs": 0, "return_token_ids": True}, self._config.sampler_request
        )
        try:
            answer, seconds = await self._endpoint.post("/completions", body)
            choice = msgspec.convert(answer, _Answer).choices[0]
        except WindowExceeded as error:
            # Our token count is exact, so the setting is wrong and every long episode would fail.
            raise UserError(f"context.window is larger than the server's: {error}") from None
        except msgspec.ValidationError as error:
            raise InfrastructureError(f"{self._config.url}: {error}") from None
        if choice.token_ids is None:
            raise UserError("the server returns no token ids: use policy.backend=chat for it")
        logprobs = choice.logprobs.token_logprobs if choice.logprobs else []
        usage = read_usage(answer.get("usage"), "prompt", "completion")
        return Generation(choice.token_ids, logprobs, 0, seconds, usage.cached if usage else None)

    async def close(self) -> None:
        """Close the connection to the server."""
        await self._endpoint.close()
