"""The strategies in which the policy writes a summary: at a length, on a schedule, or by choice."""

from collections.abc import Sequence

from autocompact.compaction.base import State, Strategy, Summarize, Turn, joined
from autocompact.episode import Message


class Threshold(Strategy):
    """Has the policy write a summary whenever the context is full."""

    always_forces = True


class Interval(Threshold):
    """Has the policy write a summary every `context.every` steps."""

    async def after_step(self, state: State) -> Summarize | None:
        """Ask for a summary if it is time."""
        return None if state.steps_since_compaction % self.config.every else Summarize()


class Learned(Strategy):
    """Offers `compact()`, so that the model chooses the moment. This is what we train."""

    offers_tool = True


class Held(Learned):
    """Offers `compact()` but never lets it happen. It is the control of a timing measurement."""

    holds = True


class SummaryIgnored(Learned):
    """Throws each summary away. It is the control that shows what a summary is worth."""

    def rebuild(
        self, opening: Sequence[Message], turns: Sequence[Turn], summary: Message
    ) -> list[Message]:
        """Return the context without the summary."""
        return joined(opening, turns)
