"""The control that shows what a summary is worth: it is written, and then left out."""

from collections.abc import Sequence

from autocompact.compaction.base import Strategy
from autocompact.episode import Message


class SummaryIgnored(Strategy):
    def rebuild(
        self, opening: Sequence[Message], turns: Sequence[Sequence[Message]], summary: Message
    ) -> list[Message]:
        return super().rebuild(opening, turns, summary)[:-1]
