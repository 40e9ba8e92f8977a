"""Encodes one episode's contexts as token ids."""

from collections.abc import Sequence
from itertools import chain

from autocompact.episode import Message, ToolSchema, begins_with, split_turns
from autocompact.models.formats.chat import ChatFormat


class ContextEncoder:
    """An exact token counter and encoder for one episode's contexts.

    It tokenizes only what a turn adds, and keeps every reply's ids as they were sampled.
    """

    def __init__(self, chat: ChatFormat, tools: Sequence[ToolSchema]) -> None:
        self._chat = chat
        self._tools = tools
        # The ids of the opening messages, and of each turn that has been encoded.
        self._pieces: dict[tuple[Message, ...], list[int]] = {}
        self._ids: list[int] = []  # The ids of the latest context.
        # The latest context, up to and including the reply that opens its last turn.
        self._settled: list[Message] = []
        self._settled_tokens = 0  # The number of tokens before that reply.

    def size(self, context: Sequence[Message]) -> int:
        """Return the exact number of tokens in the context."""
        return len(self.lend(context))

    def count(self, text: str) -> int:
        """Return the exact number of tokens in the text."""
        return len(self._chat.encode_text(text))

    def encode(self, context: Sequence[Message]) -> list[int]:
        """Return the context's token ids, as a new list."""
        return [*self.lend(context)]

    def lend(self, context: Sequence[Message]) -> list[int]:
        """Return the context's token ids in the encoder's own list, which its next call changes.

        This avoids a copy, whose cost would grow with the context.
        """
        if not begins_with(context, self._settled):
            self._settled, self._settled_tokens = [], 0
        start = max(0, len(self._settled) - 1)
        opening, turns = split_turns(context[start:])
        unsettled = turns if self._settled else [opening, *turns]
        pieces = [*map(self._piece, unsettled)]
        self._ids[self._settled_tokens :] = chain.from_iterable(pieces)
        if pieces[1:]:
            self._settled[start:] = context[start : len(context) - len(turns[-1]) + 1]
            self._settled_tokens = len(self._ids) - len(pieces[-1])
        return self._ids

    def _piece(self, messages: Sequence[Message]) -> list[int]:
        if (key := tuple(messages)) not in self._pieces:
            self._pieces[key] = self._chat.shared(self._encode_piece(key))
        return self._pieces[key]

    def _encode_piece(self, messages: Sequence[Message]) -> list[int]:
        first = messages[0]
        if first.role != "assistant":
            return self._chat.opening(messages, self._tools)
        reply = self._chat.reply(first) if first.ids is None else first.ids
        return [*reply, *self._chat.after_reply(first, messages[1:], reply[-1])]
