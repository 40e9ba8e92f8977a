"""Whose fault a failed request is, and what follows: wait, end the episode, or stop the job."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from math import inf

from autocompact.errors import InfrastructureError, Rejected, Stopped, UserError, WindowExceeded

NO_STATUS = 0  # The connection failed, or no answer came in time.


@dataclass(frozen=True)
class Fault:
    """A row of the table."""

    statuses: Container[int]
    words: str  # A pattern that the server's message must hold.
    raises: type[Exception]
    patience: float = 0  # Seconds for which the request is repeated first, within `timeout`.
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
    # The account's. Some providers use QUOTA's words for a throttle that clears in a minute.
    Fault([402], "", Stopped, 0, _QUOTA),
    QUOTA,
    RATE_LIMIT,
    # The request's, and we can mend it.
    Fault(_ERRORS, _OVERFLOW, WindowExceeded),
    Fault([413], "", WindowExceeded),
    Fault(_ERRORS, r"role\W+user\W+after|roles must alternate|user.{0,40}after.{0,20}tool",
          RolesMustAlternate),
    # The settings'. Every episode would meet it.
    Fault([401], "", UserError, 0, _KEY),
    Fault([400], r"api.key", UserError, 0, _KEY),
    Fault([404, 405], "", UserError, 0, "check {role}.url and {role}.model"),
    # The server's. A 500 often belongs to one request, so it is waited for less.
    Fault(_OUTAGE, "", InfrastructureError, inf),
    Fault([500], "", InfrastructureError, 90),
    # This episode's: a filter, or something in its text that the server cannot take.
    Fault(range(1000), "", Rejected),
)  # fmt: skip


def find_fault(status: int, words: str) -> Fault:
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
        # A copy of our own request would be searched for the table's words.
        echoes = ("input", "flagged_input", "object")
        items = (
            [v for k, v in value.items() if k not in echoes] if isinstance(value, dict) else value
        )
        for item in items:
            yield from _texts(item, depth - 1)
