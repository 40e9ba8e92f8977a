"""The protocols through which a conversation uses a policy and counts its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from autocompact.episode import Episode, Finish, Message, Purpose, Usage

_MOST_CHARACTERS_PER_TOKEN = 16  # With this bound, `clip` need not tokenize all of a huge output.


@dataclass(frozen=True)
class Reply:
    """A model's reply to one request. The fields after `message` are those of `episode.Call`."""

    message: Message
    finish: Finish
    usage: Usage
    seconds: float
    extends: bool = False
    prompt_ids: list[int] | None = None


class TokenCounter(Protocol):
    """Counts tokens as a policy does."""

    def size(self, context: Sequence[Message]) -> int:
        """Return the number of input tokens of a request with this context."""

    def count(self, text: str) -> int:
        """Return the number of tokens in the text."""


def clip(counter: TokenCounter, text: str, tokens: int) -> str:
    """Cut out the text's middle so that it fits in `tokens`, with the notice of the cut."""
    if text.isascii() and len(text) < tokens:  # Every token covers at least one byte.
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
    """A policy's state for one episode, through which that episode's replies are requested."""

    @property
    def counter(self) -> TokenCounter:
        """The token counter for this episode's contexts."""

    def adopt(self, correction: Message) -> Message:
        """Return a judge's correction in the form of the policy's own replies."""

    def given(self, context: Sequence[Message], message: Message) -> Reply:
        """Return a message of the harness as a reply, counted as if the policy had written it."""

    async def reply(
        self, context: Sequence[Message], purpose: Purpose, max_tokens: int, seed: int
    ) -> Reply:
        """Sample the model's reply to the context, of at most `max_tokens` tokens."""


class Policy(Protocol):
    """A model that many episodes can sample from at once."""

    @property
    def vocabulary(self) -> str | None:
        """A hash of the tokenizer and template, or None if the policy gives no token ids."""

    def session(self, episode: Episode) -> Session:
        """Return a session for this episode, which may be new or resumed."""

    async def close(self) -> None:
        """Release the policy's connections, threads and processes."""
