"""One episode's contexts as token ids."""

from collections.abc import Sequence

from autocompact.episode import Message, ToolSchema, split_turns
from autocompact.formats.chat import ChatFormat


class ContextEncoder:
    """Tokenizes only what a turn adds, and keeps every reply's ids as they were sampled."""

    def __init__(self, chat: ChatFormat, tools: Sequence[ToolSchema]) -> None:
        self._chat = chat
        self._tools = tools
        self._pieces: dict[tuple[Message, ...], list[int]] = {}

    def size(self, context: Sequence[Message]) -> int:
        return sum(map(len, self._split(context)))

    def count(self, text: str) -> int:
        return len(self._chat.encode_text(text))

    def encode(self, context: Sequence[Message]) -> list[int]:
        ids: list[int] = []
        for piece in self._split(context):
            ids += piece
        return ids

    def _split(self, context: Sequence[Message]) -> list[list[int]]:
        opening, turns = split_turns(context)
        keys = [tuple(messages) for messages in (opening, *turns)]
        for key in keys:
            if key not in self._pieces:
                self._pieces[key] = self._encode_piece(key)
        return [self._pieces[key] for key in keys]

    def _encode_piece(self, messages: Sequence[Message]) -> list[int]:
        first = messages[0]
        if first.role != "assistant":
            return self._chat.opening(messages, self._tools)
        reply = self._chat.reply(first) if first.ids is None else first.ids
        closing = [] if reply[-1:] == [self._chat.end_id] else [self._chat.end_id]
        return [*reply, *closing, *self._chat.after_reply(messages[1:])]
