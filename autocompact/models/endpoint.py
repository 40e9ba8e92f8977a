"""Posts requests to an OpenAI-compatible server, and handles failures as failures.py says."""

import logging
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import httpx2
import msgspec
import openai
import tenacity

from autocompact.config import JudgeConfig, PolicyConfig
from autocompact.errors import InfrastructureError, Rejected, UserError
from autocompact.models import failures
from autocompact.models.failures import NO_STATUS, QUOTA, RATE_LIMIT

log = logging.getLogger(__name__)

OPENAI_KEY = "OPENAI_API_KEY"
_ATTEMPTS = 3  # The attempts at a request if the server is not known to be up.
_ATTEMPTS_ALONE = 5  # The attempts at a request that fails while the server answers others.
_BACKOFF = tenacity.wait_exponential(0.5, max=10) + tenacity.wait_random(0, 0.5)
# These field names are also ordinary words, so an error that has one need not mean the field.
_EVERYDAY_WORDS = {"input", "messages", "model", "prompt", "text"}


class Unanswered(InfrastructureError):
    """The server took the request, and no readable answer came. It may charge for it."""


@dataclass
class _Failed(Exception):
    """The failure of one attempt at a request."""

    status: int
    words: str
    arrived: bool = True  # Whether the request may have reached the server.
    headers: Mapping[str, str] = field(default_factory=dict)
    began: float = 0

    @property
    def fault(self) -> failures.Fault:
        return failures.find_fault(self.status, self.words)


def is_openai(config: PolicyConfig | JudgeConfig) -> bool:
    """Return whether the settings point at OpenAI's own API."""
    return not config.url or config.url.lower().startswith("https://api.openai.com/")


def read_key(config: PolicyConfig | JudgeConfig) -> str:
    """Return the server's key. OpenAI's goes to no other host unless the recipe says so."""
    variable = config.api_key_env or (OPENAI_KEY if is_openai(config) else "")
    return os.environ.get(variable, "").strip()


class Endpoint:
    """A connection to an OpenAI-compatible server, which waits out rate limits and outages."""

    def __init__(
        self, config: PolicyConfig | JudgeConfig, role: str = "policy", key: str | None = None
    ) -> None:
        """Set up the client. `role` is the section of the recipe that error messages name."""
        self._config, self._role, self._key = config, role, key or read_key(config)
        self._has_answered = self._is_up = False
        self._latest_answered = 0.0  # The time at which the latest answered request was sent.
        self._client = openai.AsyncOpenAI(
            base_url=config.url, api_key=self._key or "none", timeout=config.timeout, max_retries=0
        )

    async def post(self, path: str, body: dict[str, Any]) -> tuple[dict[str, Any], float]:
        """Post a request, and return the answer and the seconds that the last attempt took."""
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(self._may_pass),
            wait=_pause,
            stop=self._gives_up,
            reraise=True,
        )
        try:
            return await retrying(self._attempt, path, msgspec.json.encode(body))
        except _Failed as failed:
            raise self._blame(failed, body) from None

    async def close(self) -> None:
        """Close the HTTP client."""
        await self._client.close()

    async def _attempt(self, path: str, content: bytes) -> tuple[dict[str, Any], float]:
        began = time.monotonic()
        try:
            raw = await self._client.post(path, content=content, cast_to=httpx2.Response)
            answer = msgspec.json.decode(raw.content, type=dict[str, Any])
        except openai.APIStatusError as error:
            words, headers = failures.server_words(error.body), error.response.headers
            raise _Failed(error.status_code, words, True, headers, began) from None
        except (openai.APIError, msgspec.DecodeError) as error:
            arrived = not isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
            raise _Failed(NO_STATUS, str(error), arrived, {}, began) from None
        if fault := answer.get("error"):  # Routers report an upstream's failure with a 200.
            code = fault.get("code") if isinstance(fault, dict) else None
            status = code if isinstance(code, int) and 400 <= code < 600 else 500
            raise _Failed(status, failures.server_words(fault), True, raw.headers, began)
        self._has_answered = self._is_up = True
        self._latest_answered = max(self._latest_answered, began)
        return answer, raw.elapsed.total_seconds()

    def _may_pass(self, error: BaseException) -> bool:
        """Return whether the failure may be temporary, so that the request is worth retrying."""
        if not isinstance(error, _Failed):
            return False
        # The judge's spending cap must count each request that may have been served, so such a
        # request is not repeated here.
        unaccounted = self._role == "judge" and error.status == NO_STATUS and error.arrived
        return bool(error.fault.patience) and not unaccounted

    def _gives_up(self, state: tenacity.RetryCallState) -> bool:
        """Return whether to stop retrying a request."""
        failed: Any = state.outcome and state.outcome.exception()
        patience = min(failed.fault.patience, self._config.timeout)
        is_outage = failed.fault not in (QUOTA, RATE_LIMIT)
        if (state.seconds_since_start or 0) + state.upcoming_sleep > patience:
            # The outage has outlasted the wait, so later requests need not wait again.
            self._is_up &= not is_outage or self._latest_answered > state.start_time
            return True
        if is_outage and not self._is_up:
            return state.attempt_number >= _ATTEMPTS
        if state.attempt_number == _ATTEMPTS:
            log.warning("trying for up to %g s: %s", patience, self._describe(failed))
        # If others were answered in the latter half of the wait, only this request is failing.
        only_this = is_outage and self._latest_answered > failed.began - state.idle_for / 2
        return only_this and state.attempt_number >= _ATTEMPTS_ALONE

    def _blame(self, failed: _Failed, body: dict[str, Any]) -> Exception:
        """Return the exception to raise for a request's final failure, with advice for the user."""
        text, kind, advice = self._describe(failed), failed.fault.raises, failed.fault.advice
        if failed.status == NO_STATUS and failed.arrived:
            kind = Unanswered
        # Until the server has taken one request, a refused field is the recipe's fault.
        named = (body.keys() - _EVERYDAY_WORDS) & set(re.findall(r"\w+", failed.words))
        if kind is Rejected and named and not self._has_answered:
            kind, advice = UserError, f"{{role}}.request can change or remove `{min(named)}`"
        return kind(f"{advice.format(role=self._role)}. {text}" if advice else text)

    def _describe(self, failed: _Failed) -> str:
        """Describe a failure in one short text, with the API key removed."""
        words = failed.words.replace(self._key, "[key]") if self._key else failed.words
        status = f"HTTP {failed.status}: " if failed.status else ""
        return f"{self._config.url or self._client.base_url.host}: {status}{words[:500]}"


def _pause(state: tenacity.RetryCallState) -> float:
    """Return the seconds to wait before a retry: what the server asks for, or else a backoff."""
    failed: Any = state.outcome and state.outcome.exception()
    for header, unit in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if (seconds := float(failed.headers[header]) / unit) > 0:
                return seconds
    return _BACKOFF(state)
