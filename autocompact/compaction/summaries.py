"""The strategies in which the policy writes a summary: at a length, on a schedule, or by choice."""

from collections.abc import Sequence

from autocompact.compaction.base import State, Strategy, Summarize, Turn, joined
from autocompact.episode import Message


class Threshold(Strategy):
    always_forces = True


class Interval(Threshold):
    async def after_step(self, state: State) -> Summarize | None:
        return None if state.steps_since_compaction % self.config.every else Summarize()


class Learned(Strategy):
    offers_tool = True


class Held(Learned):
    """The control for timing: the same prompt, and no compaction of the agent's own."""

    holds = True


class SummaryIgnored(Learned):
    """The control that shows what a summary is worth: it is written, and then left out."""

    def rebuild(
        self, opening: Sequence[Message], turns: Sequence[Turn], summary: Message
    ) -> list[Message]:
        return joined(opening, turns)
