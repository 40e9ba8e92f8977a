"""What the loop asks of a policy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from autocompact.episode import Episode, Finish, Message, Purpose, Usage

_MOST_CHARACTERS_PER_TOKEN = 16  # Spares tokenizing all of a huge output.


@dataclass(frozen=True)
class Reply:
    message: Message
    finish: Finish
    usage: Usage
    seconds: float
    extends: bool = False
    prompt_ids: list[int] | None = None


class TokenCounter(Protocol):
    """Measures in a policy's tokens."""

    def size(self, context: Sequence[Message]) -> int:
        """The input tokens of a request with this context."""

    def count(self, text: str) -> int: ...


def clip(counter: TokenCounter, text: str, tokens: int) -> str:
    """The text's beginning and end, within so many tokens, a notice of the cut included."""
    if text.isascii() and len(text) < tokens:  # No vocabulary splits a byte.
        return text
    keep = min(len(text), max(0, tokens) * _MOST_CHARACTERS_PER_TOKEN)
    while True:
        clipped = text
        if keep < len(text):
            head, tail = text[: keep - keep // 2], text[len(text) - keep // 2 :]
            clipped = f"{head}\n[output cut]\n{tail}"
        size = counter.count(clipped)
        if size <= tokens or not keep:
            return clipped
        keep = min(keep - 1, keep * tokens // size)


class Session(Protocol):
    """A policy's side of one episode."""

    @property
    def counter(self) -> TokenCounter: ...

    def adopt(self, correction: Message) -> Message:
        """A judge's reply, as the policy would hold it had it written it."""

    def given(self, context: Sequence[Message], message: Message) -> Reply:
        """The harness's reply in the policy's place, counted as if the policy had written it."""

    async def reply(
        self, context: Sequence[Message], purpose: Purpose, max_tokens: int, seed: int
    ) -> Reply: ...


class Policy(Protocol):
    @property
    def vocabulary(self) -> str | None:
        """Names the tokenizer, where the policy works in token ids."""

    def session(self, episode: Episode) -> Session: ...

    async def close(self) -> None: ...
