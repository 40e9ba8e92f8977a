"""Posts requests to an OpenAI-compatible server, and acts on the table in failures.py."""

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
_ATTEMPTS = 3  # Where there is no outage to wait out.
_ATTEMPTS_ALONE = 5  # While the server answers other requests.
_BACKOFF = tenacity.wait_exponential(0.5, max=10) + tenacity.wait_random(0, 0.5)
_EVERYDAY_WORDS = {"input", "messages", "model", "prompt", "text"}


class Unanswered(InfrastructureError):
    """The server took the request, and no readable answer came. It may charge for it."""


@dataclass
class _Failed(Exception):
    """One attempt's failure."""

    status: int
    words: str
    arrived: bool = True
    headers: Mapping[str, str] = field(default_factory=dict)
    began: float = 0

    @property
    def fault(self) -> failures.Fault:
        return failures.find_fault(self.status, self.words)


def is_openai(config: PolicyConfig | JudgeConfig) -> bool:
    return not config.url or config.url.lower().startswith("https://api.openai.com/")


def read_key(config: PolicyConfig | JudgeConfig) -> str:
    """Return the server's key. OpenAI's goes to no other host unless the recipe says so."""
    variable = config.api_key_env or (OPENAI_KEY if is_openai(config) else "")
    return os.environ.get(variable, "").strip()


class Endpoint:
    def __init__(
        self, config: PolicyConfig | JudgeConfig, role: str = "policy", key: str | None = None
    ) -> None:
        """`role` is the section of the recipe, which error messages name."""
        self._config, self._role, self._key = config, role, key or read_key(config)
        self._has_answered = self._is_up = False
        self._latest_answered = 0.0  # When the latest request that got its answer was sent.
        self._client = openai.AsyncOpenAI(
            base_url=config.url, api_key=self._key or "none", timeout=config.timeout, max_retries=0
        )

    async def post(self, path: str, body: dict[str, Any]) -> tuple[dict[str, Any], float]:
        """Return the answer, and the seconds that the last attempt took."""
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
        if not isinstance(error, _Failed):
            return False
        # A judge's ledger must account for each request that may have been served.
        unaccounted = self._role == "judge" and error.status == NO_STATUS and error.arrived
        return bool(error.fault.patience) and not unaccounted

    def _gives_up(self, state: tenacity.RetryCallState) -> bool:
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
        # Others were answered in the latter half of this request's wait.
        only_this = is_outage and self._latest_answered > failed.began - state.idle_for / 2
        return only_this and state.attempt_number >= _ATTEMPTS_ALONE

    def _blame(self, failed: _Failed, body: dict[str, Any]) -> Exception:
        text, kind, advice = self._describe(failed), failed.fault.raises, failed.fault.advice
        if failed.status == NO_STATUS and failed.arrived:
            kind = Unanswered
        # Until the server has taken one request, a refused field is the recipe's fault.
        named = (body.keys() - _EVERYDAY_WORDS) & set(re.findall(r"\w+", failed.words))
        if kind is Rejected and named and not self._has_answered:
            kind, advice = UserError, f"{{role}}.request can change or remove `{min(named)}`"
        return kind(f"{advice.format(role=self._role)}. {text}" if advice else text)

    def _describe(self, failed: _Failed) -> str:
        words = failed.words.replace(self._key, "[key]") if self._key else failed.words
        status = f"HTTP {failed.status}: " if failed.status else ""
        return f"{self._config.url or self._client.base_url.host}: {status}{words[:500]}"


def _pause(state: tenacity.RetryCallState) -> float:
    failed: Any = state.outcome and state.outcome.exception()
    for header, unit in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if (seconds := float(failed.headers[header]) / unit) > 0:
                return seconds
    return _BACKOFF(state)
