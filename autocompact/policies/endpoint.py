"""Requests to an OpenAI-compatible server, and whose fault each kind of failure is."""

import logging
import os
import re
from contextlib import suppress
from typing import Annotated, Any

import httpx2
import msgspec
import openai
import tenacity

from autocompact.config import JudgeConfig, PolicyConfig
from autocompact.episode import Usage
from autocompact.errors import InfrastructureError, Stopped, UserError
from autocompact.policies.base import WindowExceeded

log = logging.getLogger(__name__)

# When a prompt fills vLLM's window exactly, its error speaks of max_tokens, not of the context.
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|max_tokens must be at least 1, got 0", re.IGNORECASE
)
_WILL_NOT_PASS = {400, 401, 402, 403, 404, 405, 422}
_NO_QUOTA = {"insufficient_quota", "billing_not_active"}
_THIS_TEXT_REFUSED = {"invalid_prompt", "content_filter", "content_policy_violation"}
_ATTEMPTS = 3
_BACKOFF = tenacity.wait_exponential(0.5, max=30) + tenacity.wait_random(0, 0.5)


class Unanswered(InfrastructureError):
    """The server took the request, and no readable answer came. It may charge for it."""


class CacheCounts(msgspec.Struct):
    cached_tokens: int | None = None


class _Counts(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: CacheCounts | None = None


class _Completion[Shape](msgspec.Struct):
    choices: Annotated[list[Shape], msgspec.Meta(min_length=1)]
    usage: _Counts | None = None


class Endpoint:
    def __init__(self, config: PolicyConfig | JudgeConfig, key: str | None = None) -> None:
        self._model, self._url, self._patience = config.model, config.url, config.timeout
        self._key = key or os.environ.get(config.api_key_env, "").strip()
        self._is_judge, self._has_answered = isinstance(config, JudgeConfig), False
        # The client's own retries would repeat a request for which there is no quota.
        self._client = openai.AsyncOpenAI(
            base_url=config.url, api_key=self._key or "none", timeout=config.timeout, max_retries=0
        )

    @property
    def host(self) -> str:
        return str(self._client.base_url.host)

    async def complete[Shape](
        self, path: str, body: dict[str, Any], choice: type[Shape]
    ) -> tuple[Shape, Usage | None, float]:
        """A completion's first choice, its token counts, and the last attempt's seconds."""
        response, seconds = await self.post(path, body, _Completion[choice])  # type: ignore[valid-type]
        usage = None
        if counts := response.usage:
            cached = (counts.prompt_tokens_details or CacheCounts()).cached_tokens
            usage = Usage(counts.prompt_tokens, counts.completion_tokens, cached)
        return response.choices[0], usage, seconds

    async def post[Shape](
        self, path: str, body: dict[str, Any], shape: type[Shape]
    ) -> tuple[Shape, float]:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(self._may_pass),
            wait=_pause,
            stop=self._stop,
            reraise=True,
        )
        try:
            raw: httpx2.Response = await retrying(
                self._client.post,
                path,
                content=msgspec.json.encode({"model": self._model, **body}),
                cast_to=httpx2.Response,
            )
            self._has_answered = True
            return msgspec.json.decode(raw.content, type=shape), raw.elapsed.total_seconds()
        except openai.APIStatusError as error:
            raise self._blame(error) from None
        except (openai.APIError, msgspec.DecodeError) as error:
            kind = InfrastructureError if _never_arrived(error) else Unanswered
            raise kind(self._describe(error)) from None

    async def close(self) -> None:
        await self._client.close()

    def _may_pass(self, error: BaseException) -> bool:
        if isinstance(error, openai.APIStatusError):
            passing = error.status_code in (408, 409, 429) or error.status_code >= 500
            return passing and error.code not in _NO_QUOTA
        # A judge must account for each request that may have arrived.
        return _never_arrived(error) if self._is_judge else isinstance(error, openai.APIError)

    def _stop(self, state: tenacity.RetryCallState) -> bool:
        """A rate limit, or the outage of a judge that did work, is waited out like a reply."""
        if state.idle_for + state.upcoming_sleep > self._patience:
            return True
        error = state.outcome.exception() if state.outcome else None
        if not (
            isinstance(error, openai.RateLimitError) or (self._is_judge and self._has_answered)
        ):
            return state.attempt_number >= _ATTEMPTS
        if error and state.attempt_number == _ATTEMPTS:
            log.warning("trying for up to %g s: %s", self._patience, self._describe(error))
        return False

    def _blame(self, error: openai.APIStatusError) -> Exception:
        text = self._describe(error)
        if error.code in _NO_QUOTA:
            return Stopped(f"the quota is used up; the same command resumes. {text}")
        if error.status_code == 400 and _TOO_LONG.search(text):
            return WindowExceeded(text)
        if error.status_code in _WILL_NOT_PASS and error.code not in _THIS_TEXT_REFUSED:
            return UserError(text)
        return InfrastructureError(text)

    def _describe(self, error: BaseException) -> str:
        text = str(error).replace(self._key, "[key]") if self._key else str(error)
        return f"{self._url or self.host}: {text[:500]}"


def _never_arrived(error: BaseException) -> bool:
    return isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)


def _pause(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    if isinstance(error, openai.APIStatusError):
        for header, unit in (("retry-after-ms", 1000), ("retry-after", 1)):
            with suppress(KeyError, ValueError):
                if (seconds := float(error.response.headers[header]) / unit) > 0:
                    return seconds
    return _BACKOFF(state)
