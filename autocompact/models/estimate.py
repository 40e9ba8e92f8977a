"""Estimates token counts for a policy whose tokenizer is not available."""

import json
import re
from collections.abc import Sequence
from functools import cache
from itertools import islice

from msgspec.structs import replace

from autocompact.episode import Episode, Message, Usage, begins_with

# This splits more finely than real tokenizers do, so that an estimate errs on the high side.
_TOKEN = re.compile(r"[A-Za-z]{1,6}| {2,16}|[^ ]")
_FRAME_TOKENS = 10  # The tokens that a chat template puts around a message.
# No real token holds nearly this many words or characters, so a reported count that implies
# more cannot be right.
_MOST_WORDS, _MOST_CHARACTERS = 8, 200


class Estimator:
    """A token counter that combines the server's reported counts with estimates from the text."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._estimates: dict[Message, int] = {}
        self._least = cache(_fewest_tokens)

    def size(self, context: Sequence[Message]) -> int:
        """Return the server's count for the prefix that it has seen, plus an estimated rest."""
        exchanges = self._episode.exchanges
        own = (e for e in reversed(exchanges) if e.call.purpose != "compress")
        for exchange in (*islice(own, 2), *exchanges[:1]):  # The latest may be a dropped probe.
            seen = self._episode.resolve(exchange.call.context)
            if begins_with(context, seen):
                return exchange.call.usage.input + sum(map(self.message_size, context[len(seen) :]))
        return self.count(json.dumps(self._episode.start.tools)) + sum(
            map(self.message_size, context)
        )

    def usage(
        self, context: Sequence[Message], reply: Message, reported: Usage | None = None
    ) -> Usage:
        """Return the endpoint's counts, with an estimate for any that is absent or impossible."""
        usage, visible = reported or Usage(0, 0), self.message_size(reply)
        if usage.input < max(1, sum(map(self._least, context))):
            usage = replace(usage, input=self.size(context), cached=None)
        if usage.output < _fewest_tokens(reply):
            return replace(usage, output=visible)
        if not usage.reasoning and usage.output > 2 * visible + _FRAME_TOKENS:
            # The excess must be reasoning that the provider neither shows nor reports.
            return replace(usage, reasoning=usage.output - visible)
        return usage

    def count(self, text: str) -> int:
        """Estimate the number of tokens in the text."""
        return len(_TOKEN.findall(text))

    def message_size(self, message: Message) -> int:
        """Estimate a message's tokens, with its reasoning, its calls and the template's frame."""
        if message not in self._estimates:
            calls = [self.count(f"{c.name}{c.arguments}") + _FRAME_TOKENS for c in message.calls]
            text = self.count(message.content) + self.count(message.reasoning)
            self._estimates[message] = _FRAME_TOKENS + text + sum(calls)
        return self._estimates[message]


def _fewest_tokens(message: Message) -> float:
    """Return a lower bound on the message's tokens under any tokenizer."""
    text = message.content + "".join(f"{call.name}{call.arguments}" for call in message.calls)
    return max(len(text.split()) / _MOST_WORDS, len(text) / _MOST_CHARACTERS)
