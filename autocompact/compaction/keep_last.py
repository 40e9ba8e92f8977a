"""First in, first out: only the newest turns stay."""

from autocompact.compaction.base import State, Strategy, joined
from autocompact.episode import Message


class KeepLast(Strategy):
    async def after_step(self, state: State) -> list[Message]:
        return joined(state.opening, state.turns[-max(1, self.keep_turns) :])
