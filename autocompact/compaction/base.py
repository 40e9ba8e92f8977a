"""A strategy says when to compact, and what the context becomes. It deals in messages alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from autocompact.config import ContextConfig
from autocompact.episode import Message


@dataclass(frozen=True)
class Strategy:
    offers_tool: bool = False  # The agent has compact().
    always_forces: bool = False  # It compacts when the window fills, even with no `force_at`.

    def rewrite(self, context: Sequence[Message], config: ContextConfig) -> Sequence[Message]:
        """The context for the next action, where no summary is needed to make it."""
        return context

    def rebuild(
        self, opening: Sequence[Message], turns: Sequence[Sequence[Message]], summary: Message
    ) -> list[Message]:
        return [*opening, *(message for turn in turns for message in turn), summary]
