"""The interface of strategies, which deal in messages and never in token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from autocompact.config import ContextConfig
from autocompact.episode import Message, ProbeVerdict, Trigger
from autocompact.tools.base import ToolDefinition

HEADING = "# Your work so far, compressed"
type Turn = list[Message]  # A reply, and all that follows it.


class State(Protocol):
    """What a strategy sees of an episode, and the model calls that it can make.

    Those calls are stored in the journal, so a resumed episode repeats none of them.
    """

    context: list[Message]  # What the model sees now.
    opening: list[Message]  # What precedes the first turn: system prompt, task, perhaps a summary.
    turns: list[Turn]  # The turns that are in the context.
    history: list[Turn]  # Every step's turn, as it first was. Step n is `history[n - 1]`.
    steps_since_compaction: int  # Before the first compaction, this counts all steps.

    def size(self, context: Sequence[Message]) -> int:
        """Return the policy's input tokens for a request with that context."""

    def count(self, text: str) -> int:
        """Return the number of the policy's tokens in a text."""

    def is_too_late(self, probed: bool = False) -> bool:
        """Return whether `context.tail_guard` is on, and a summary could no longer pay."""

    async def probe(self, question: str) -> tuple[Message, Message] | None:
        """Ask the policy a question that stays out of the context. Only evaluations allow this.

        Returns the question and the reply, or None if the window has no room for them.
        """

    def record(self, verdict: ProbeVerdict) -> None:
        """Store what the latest probe came to, for the report."""

    async def compress(self, instructions: str, text: str) -> str:
        """Return the compressor's reply to a text. Only evaluations allow this."""


@dataclass(frozen=True)
class Summarize:
    """A strategy's request that the policy write a summary now."""

    trigger: Trigger = "rule"  # The report groups compactions by this.
    after: Sequence[
        Message
    ] = ()  # A probe and its reply, which the request for the summary extends.


class ContextTool(ToolDefinition):
    """A tool that a strategy offers. It acts on the context, and never sees the sandbox."""

    async def run(
        self, state: State, /, *args: Any, **arguments: Any
    ) -> str | Sequence[Message] | Summarize:
        """Answer one call with a text, a new context, or a request for a summary.

        `state.context` ends before the reply that made the call. After a new context, that reply
        is kept only if it made other calls too.
        """
        raise NotImplementedError


class Compact(ContextTool):
    """The `compact()` tool, with which the model asks to write a summary."""

    name = "compact"
    description = "Replace your history with a summary, which you will write next."

    async def run(self, state: State) -> Summarize:
        """Ask for a summary."""
        return Summarize("model")


class Strategy:
    """Decides when to compact an episode's context, and what the context becomes.

    This base class never compacts. One instance serves one episode, and its attributes do not
    survive a resume.
    """

    offers_tool: ClassVar[bool] = False  # The model has `compact()`.
    holds: ClassVar[bool] = False  # A reply that calls `compact()` is drawn again, then refused.
    always_forces: ClassVar[bool] = False  # A full window is summarized, even with no `force_at`.
    needs: ClassVar[dict[str, str]] = {}  # Modules that it imports, and the extra that has each.
    tools: Sequence[ContextTool] = ()  # Further tools with which the model manages its context.

    def __init__(self, config: ContextConfig) -> None:
        self.config = config  # The recipe's `context` keys. Your own settings are in its `options`.
        self.keep_turns = config.keep_turns  # So many turns are carried beside a summary.
        self.backstop = config.window  # A summary is forced at this size.

    @property
    def all_tools(self) -> list[ContextTool]:
        """Its `tools`, after `compact()` if it offers that."""
        return [*[Compact()] * self.offers_tool, *self.tools]

    def inputs(self) -> object:
        """Return what it reads from files. A run is not resumed if that has changed."""
        return None

    def load(self) -> None:
        """Load what it needs. A job calls this before its first episode, to fail early."""

    def footer(self, step: int) -> str:
        """Return text to append to a step's last result. Steps are counted from 1."""
        return ""

    async def after_step(self, state: State) -> Sequence[Message] | Summarize | None:
        """Return a new context, a request for a summary, or None to go on unchanged."""
        return None

    def rebuild(
        self, opening: Sequence[Message], turns: Sequence[Turn], summary: Message
    ) -> list[Message]:
        """Return the context that follows a summary, given the turns to carry over."""
        return [*joined(opening, turns), summary]


def joined(opening: Sequence[Message], turns: Sequence[Turn]) -> list[Message]:
    """Return the opening and the turns as one context."""
    return [*opening, *(message for turn in turns for message in turn)]


def as_text(messages: Sequence[Message]) -> str:
    """Return messages as plain text, for a model that reads an episode but takes no part in it."""
    parts = []
    for message in messages:
        calls = [
            "\n".join([f"{call.name}:", *(f"{key} = {v}" for key, v in call.arguments.items())])
            for call in message.calls
        ]
        speaker = {"assistant": "agent", "tool": "result"}.get(message.role, "note")
        parts.append("\n".join(filter(None, [f"[{speaker}]", message.content, *calls])))
    return "\n\n".join(parts)


class HistoryCompressor(Strategy):
    """A base for strategies that rewrite all but the last turn, once the history is long."""

    always_forces = True

    async def shorten(self, state: State, history: str) -> str:
        """Return a shorter text to stand for the history."""
        raise NotImplementedError

    async def after_step(self, state: State) -> list[Message] | None:
        """Replace the older turns by their shortened text, if that makes the context smaller."""
        task, older = state.context[:2], joined(state.opening[2:], state.turns[:-1])
        length = state.size(state.context) - state.size(task)
        if not older or length <= self.config.history_tokens or state.is_too_late():
            return None
        text = (await self.shorten(state, as_text(older))).strip()
        shorter = [*task, Message("user", "compressor", f"{HEADING}\n{text}"), *state.turns[-1]]
        return shorter if text and state.size(shorter) < state.size(state.context) else None
