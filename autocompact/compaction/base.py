"""A strategy says when to compact, and what the context becomes. It deals in messages alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from autocompact.episode import Message


@dataclass(frozen=True)
class Strategy:
    offers_tool: bool = False  # The agent has compact().
    always_forces: bool = False  # It compacts when the window fills, even with no `force_at`.

    def rebuild(
        self, opening: Sequence[Message], turns: Sequence[Sequence[Message]], summary: Message
    ) -> list[Message]:
        return [*opening, *(message for turn in turns for message in turn), summary]
