"""First in, first out: only the newest turns stay."""

from autocompact.compaction.base import State, Strategy, joined
from autocompact.episode import Message


class KeepLast(Strategy):
    """Drops all but the last `context.keep_turns` turns."""

    async def after_step(self, state: State) -> list[Message]:
        """Return the opening and the newest turns."""
        return joined(state.opening, state.turns[-max(1, self.keep_turns) :])
