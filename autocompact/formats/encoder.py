"""One episode's contexts as token ids."""

from collections.abc import Sequence

from autocompact.episode import Message, ToolSchema, begins_with, split_turns
from autocompact.formats.chat import ChatFormat


class ContextEncoder:
    """Tokenizes only what a turn adds, and keeps every reply's ids as they were sampled."""

    def __init__(self, chat: ChatFormat, tools: Sequence[ToolSchema]) -> None:
        self._chat = chat
        self._tools = tools
        self._pieces: dict[tuple[Message, ...], list[int]] = {}
        # The latest context, up to the reply that opens its last turn, and the ids before that.
        self._settled: list[Message] = []
        self._ids: list[int] = []

    def size(self, context: Sequence[Message]) -> int:
        last = self._advance(context)
        return len(self._ids) + len(last)

    def count(self, text: str) -> int:
        return len(self._chat.encode_text(text))

    def encode(self, context: Sequence[Message]) -> list[int]:
        last = self._advance(context)
        return self._ids + last

    def _advance(self, context: Sequence[Message]) -> list[int]:
        """The ids of the last turn. Those before it are then in `_ids`."""
        if not begins_with(context, self._settled):
            self._settled, self._ids = [], []
        start = max(0, len(self._settled) - 1)
        opening, turns = split_turns(context[start:])
        *earlier, last = turns if self._settled else [opening, *turns]
        for messages in earlier:
            self._ids += self._piece(messages)
        if earlier:
            self._settled[start:] = context[start : len(context) - len(last) + 1]
        return self._piece(last)

    def _piece(self, messages: Sequence[Message]) -> list[int]:
        if (key := tuple(messages)) not in self._pieces:
            self._pieces[key] = self._chat.shared(self._encode_piece(key))
        return self._pieces[key]

    def _encode_piece(self, messages: Sequence[Message]) -> list[int]:
        first = messages[0]
        if first.role != "assistant":
            return self._chat.opening(messages, self._tools)
        reply = self._chat.reply(first) if first.ids is None else first.ids
        closing = [] if reply[-1:] == [self._chat.end_id] else [self._chat.end_id]
        return [*reply, *closing, *self._chat.after_reply(messages[1:])]
