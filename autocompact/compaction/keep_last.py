"""The control that needs no model: only the newest turns stay."""

from collections.abc import Sequence

from autocompact.compaction.base import Strategy
from autocompact.config import ContextConfig
from autocompact.episode import Message, split_turns


class KeepLast(Strategy):
    def rewrite(self, context: Sequence[Message], config: ContextConfig) -> Sequence[Message]:
        opening, turns = split_turns(context)
        return [*opening, *(message for turn in turns[-config.keep_turns :] for message in turn)]
