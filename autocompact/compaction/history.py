"""The frame of the strategies that rewrite all but the last turn, once the history is long."""

from autocompact.compaction.base import State, Strategy, as_text, joined
from autocompact.episode import Message

HEADING = "# Your work so far, compressed"


class HistoryCompressor(Strategy):
    always_forces = True

    async def shorten(self, state: State, history: str) -> str:
        raise NotImplementedError

    async def after_step(self, state: State) -> list[Message] | None:
        task, older = state.context[:2], joined(state.opening[2:], state.turns[:-1])
        length = state.size(state.context) - state.size(task)
        if not older or length <= self.config.history_tokens or state.is_too_late():
            return None
        text = (await self.shorten(state, as_text(older))).strip()
        shorter = [*task, Message("user", "compressor", f"{HEADING}\n{text}"), *state.turns[-1]]
        return shorter if text and state.size(shorter) < state.size(state.context) else None
