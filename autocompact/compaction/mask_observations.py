"""Every action stays, and the results of older turns give way to a placeholder."""

from msgspec import structs

from autocompact.compaction.base import State, Strategy, joined
from autocompact.episode import Message

MASK = "[older output left out]"


class MaskObservations(Strategy):
    """Hides the results of all but the last `context.keep_turns` turns."""

    async def after_step(self, state: State) -> list[Message]:
        """Return the context with a placeholder for each older result."""
        recent = max(1, self.keep_turns)
        older = [[_masked(message) for message in turn] for turn in state.turns[:-recent]]
        return joined(state.opening, older + state.turns[-recent:])


def _masked(message: Message) -> Message:
    if message.role != "tool" or len(message.content) <= len(MASK):
        return message
    return structs.replace(message, content=MASK)
