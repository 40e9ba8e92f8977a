"""Sizes for a policy whose tokenizer we do not have."""

import json
import re
from collections.abc import Sequence
from itertools import islice

from autocompact.episode import Episode, Message, begins_with

# Finer than real vocabularies split, so that an estimate errs on the high side.
_TOKEN = re.compile(r"[A-Za-z]{1,6}| {2,16}|[^ ]")
_FRAME_TOKENS = 10  # What a template puts around a message.


class Estimator:
    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._estimates: dict[Message, int] = {}

    def size(self, context: Sequence[Message]) -> int:
        """The endpoint's own count for the part that it has seen, and an estimate for the rest."""
        exchanges = self._episode.exchanges
        own = (e for e in reversed(exchanges) if e.call.purpose != "compress")
        for exchange in (*islice(own, 2), *exchanges[:1]):  # The latest may be a dropped probe.
            seen = self._episode.resolve(exchange.call.context)
            if begins_with(context, seen):
                return exchange.call.usage.input + sum(map(self.message_size, context[len(seen) :]))
        return self.count(json.dumps(self._episode.start.tools)) + sum(
            map(self.message_size, context)
        )

    def count(self, text: str) -> int:
        return len(_TOKEN.findall(text))

    def message_size(self, message: Message) -> int:
        if message not in self._estimates:
            calls = [self.count(f"{c.name}{c.arguments}") + _FRAME_TOKENS for c in message.calls]
            self._estimates[message] = _FRAME_TOKENS + self.count(message.content) + sum(calls)
        return self._estimates[message]
