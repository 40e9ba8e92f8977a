"""ACON: a separate model compresses the history or an observation, by a written guideline."""

from functools import cached_property

from msgspec import Struct, structs

from autocompact.compaction.base import HistoryCompressor, State, as_text
from autocompact.episode import Message
from autocompact.utils.files import find, read_settings


class GuidelineFile(Struct, forbid_unknown_fields=True, kw_only=True):
    """A file in configs/guidelines/, with the compressor's instructions."""

    version: str | int
    models: dict[str, str] = {}  # Those that it was tuned with.
    history: str
    observation: str


def load_guideline(name: str) -> GuidelineFile:
    """Read the guideline that a name or a path gives."""
    return read_settings(find(name, "configs/guidelines", ".yaml"), GuidelineFile)


class Guideline(HistoryCompressor):
    """Has the compressor rewrite the history, or else each long observation."""

    @cached_property
    def _guideline(self) -> GuidelineFile:
        return load_guideline(self.config.guideline)

    def inputs(self) -> object:
        """Return the guideline's two texts."""
        return self._guideline.history, self._guideline.observation

    async def after_step(self, state: State) -> list[Message] | None:
        """Compress the history or the latest results, as `context.compress` says."""
        if self.config.compress == "history":
            return await super().after_step(state)
        if state.is_too_late():
            return None
        earlier = state.context[: -len(state.turns[-1])]
        return earlier + [await self._observation(state, message) for message in state.turns[-1]]

    async def shorten(self, state: State, history: str) -> str:
        """Return the compressor's version of the history."""
        text = f"<task>\n{state.context[1].content}\n</task>\n\n<history>\n{history}\n</history>"
        return await state.compress(self._guideline.history, text)

    async def _observation(self, state: State, message: Message) -> Message:
        tokens = state.count(message.content) if message.role == "tool" else 0
        if tokens <= self.config.observation_threshold:
            return message
        before = as_text(state.context[2 : state.context.index(message)])
        text = await state.compress(
            self._guideline.observation,
            f"<task>\n{state.context[1].content}\n</task>\n\n<history>\n{before}\n</history>\n\n"
            f"<observation>\n{message.content}\n</observation>",
        )
        if not text or state.count(text) >= tokens:
            return message
        return structs.replace(message, author="compressor", content=text)
