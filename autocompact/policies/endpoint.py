"""Requests to an OpenAI-compatible server, and whose fault each kind of failure is."""

import os
import re
from typing import Annotated, Any, Generic, TypeVar

import httpx2
import msgspec
import openai

from autocompact.config import PolicyConfig
from autocompact.episode import Usage
from autocompact.errors import InfrastructureError, UserError
from autocompact.policies.base import WindowExceeded

Choice = TypeVar("Choice")

_TOO_LONG = re.compile(r"context[ _](length|size|window)", re.IGNORECASE)
_WILL_NOT_PASS = {400, 401, 402, 403, 404, 405, 422}


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Counts(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _Details | None = None


class _Response(msgspec.Struct, Generic[Choice]):
    choices: Annotated[list[Choice], msgspec.Meta(min_length=1)]
    usage: _Counts | None = None


class Endpoint:
    def __init__(self, config: PolicyConfig) -> None:
        self._model, self._url = config.model, config.url
        self._key = os.environ.get(config.api_key_env, "").strip()
        self._client = openai.AsyncOpenAI(
            base_url=config.url, api_key=self._key or "none", timeout=config.timeout
        )

    async def post(
        self, path: str, body: dict[str, Any], choice: type[Choice]
    ) -> tuple[Choice, Usage | None, float]:
        """The response's first choice, its token counts, and the last attempt's seconds."""
        try:
            raw = await self._client.post(
                path, body={"model": self._model, **body}, cast_to=httpx2.Response
            )
            shape = _Response[choice]  # type: ignore[valid-type]
            response = msgspec.json.decode(raw.content, type=shape)
        except openai.APIStatusError as error:
            raise self._blame(error) from None
        except (openai.APIError, msgspec.DecodeError) as error:
            raise InfrastructureError(self._describe(error)) from None
        usage = None
        if counts := response.usage:
            cached = (counts.prompt_tokens_details or _Details()).cached_tokens
            usage = Usage(counts.prompt_tokens, counts.completion_tokens, cached)
        return response.choices[0], usage, raw.elapsed.total_seconds()

    async def close(self) -> None:
        await self._client.close()

    def _blame(self, error: openai.APIStatusError) -> Exception:
        text = self._describe(error)
        if error.status_code == 400 and _TOO_LONG.search(text):
            return WindowExceeded(text)
        if error.status_code in _WILL_NOT_PASS or error.code == "insufficient_quota":
            return UserError(text)
        return InfrastructureError(text)

    def _describe(self, error: Exception) -> str:
        text = str(error).replace(self._key, "[key]") if self._key else str(error)
        return f"{self._url}: {text[:500]}"
