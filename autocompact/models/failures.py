"""Classifies failed requests, to decide whether to retry, end the episode or stop the job."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from math import inf

from autocompact.errors import InfrastructureError, Rejected, Stopped, UserError, WindowExceeded

NO_STATUS = 0  # The connection failed, or no answer came in time.


@dataclass(frozen=True)
class Fault:
    """One kind of failure: how to recognize it, how long to retry, and what to raise."""

    statuses: Container[int]
    words: str  # A regular expression to search for in the server's message.
    raises: type[Exception]
    patience: float = 0  # Seconds for which the request is retried, at most the recipe's `timeout`.
    advice: str = ""  # `{role}` stands for the section of the recipe, such as `policy`.


class RolesMustAlternate(Rejected):
    """The server takes no user message after a tool's result or another user message."""


_ERRORS = range(400, 600)
_OVERFLOW = (
    r"context[ _-]?(length|size|window|limit)|(prompt|input) (is )?too long|too many \w* ?tokens"
    r"|input token\w* .{0,30}exceed|maximum (prompt|input|model) length|range of input length"
    r"|too large for model|exceeded model token limit"
    r"|max_tokens must be at least 1, got"  # vLLM's words when the prompt fills its window.
)
_QUOTA = "the quota is used up; the same command resumes"
_KEY = "set {role}.api_key_env to the name of the variable that holds this server's key"
_OUTAGE = (NO_STATUS, 408, 409, *range(501, 600))

QUOTA = Fault(_ERRORS, r"insufficient_quota|billing_not|credit balance", Stopped, 180, _QUOTA)
RATE_LIMIT = Fault([429], "", InfrastructureError, inf)
# The first row that matches applies.
FAULTS = (
    # The account is at a limit. QUOTA is retried for a while, because some providers use its
    # words for a throttle that clears in a minute.
    Fault([402], "", Stopped, 0, _QUOTA),
    QUOTA,
    RATE_LIMIT,
    # The request is at fault, and the caller can change it.
    Fault(_ERRORS, _OVERFLOW, WindowExceeded),
    Fault([413], "", WindowExceeded),
    Fault(_ERRORS, r"role\W+user\W+after|roles must alternate|user.{0,40}after.{0,20}tool",
          RolesMustAlternate),
    # The settings are wrong, so every episode would fail.
    Fault([401], "", UserError, 0, _KEY),
    Fault([400], r"api.key", UserError, 0, _KEY),
    Fault([404, 405], "", UserError, 0, "check {role}.url and {role}.model"),
    # The server is at fault. A 500 often concerns only one request, so it is retried for less long.
    Fault(_OUTAGE, "", InfrastructureError, inf),
    Fault([500], "", InfrastructureError, 90),
    # Only this episode is affected: a filter, or the server itself, refuses something in its text.
    Fault(range(1000), "", Rejected),
)  # fmt: skip


def find_fault(status: int, words: str) -> Fault:
    """Return the first of `FAULTS` that matches this HTTP status and error message."""
    return next(
        fault
        for fault in FAULTS
        if status in fault.statuses and re.search(fault.words, words, re.IGNORECASE)
    )


def server_words(body: object) -> str:
    """Return what an error's body says, in whichever shape the provider sent it."""
    return "; ".join(dict.fromkeys(_texts(body)))


def _texts(value: object, depth: int = 8) -> Iterator[str]:
    if isinstance(value, str) and value.strip():
        yield value.strip()
    elif isinstance(value, dict | list) and depth:
        # Skip echoes of our own request, whose text might match a pattern in `FAULTS`.
        echoes = ("input", "flagged_input", "object")
        items = (
            [v for k, v in value.items() if k not in echoes] if isinstance(value, dict) else value
        )
        for item in items:
            yield from _texts(item, depth - 1)
