"""A strategy says when to compact, and what the context becomes. It deals in messages alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from autocompact.config import ContextConfig
from autocompact.episode import Message, ProbeVerdict, Trigger

type Turn = list[Message]  # A reply, and all that follows it.


class State(Protocol):
    """An episode, just after a step. A model call is stored, so a resumed episode repeats none."""

    context: list[Message]
    opening: list[Message]  # What precedes the first turn: system prompt, task, perhaps a summary.
    turns: list[Turn]  # Those in the context.
    history: list[Turn]  # All of the episode's, as they first were.
    steps_since_compaction: int

    def size(self, context: Sequence[Message]) -> int:
        """In the policy's tokens, as a request."""

    def count(self, text: str) -> int: ...

    def is_too_late(self, probed: bool = False) -> bool:
        """`context.tail_guard` is on, and too few steps are left for a summary to pay."""

    async def probe(self, question: str) -> tuple[Message, Message] | None:
        """The question and the policy's reply, which leave no trace. None if there is no room."""

    def record(self, verdict: ProbeVerdict) -> None:
        """What the latest probe came to, for the report."""

    async def compress(self, instructions: str, text: str) -> str:
        """The compressor's reply."""


@dataclass(frozen=True)
class Summarize:
    """Have the policy write a summary now."""

    trigger: Trigger = "rule"
    after: Sequence[Message] = ()  # A probe and its reply, which the request extends.


class Strategy:
    """Each episode has one of its own. What it stores is lost when the episode is resumed."""

    offers_tool: ClassVar[bool] = False  # The agent has compact().
    holds: ClassVar[bool] = False  # But a reply that calls it is drawn again, and at last refused.
    always_forces: ClassVar[bool] = False  # It summarizes a full window, even with no `force_at`.
    needs: ClassVar[dict[str, str]] = {}  # Modules that it imports, and the extra that has each.

    def __init__(self, config: ContextConfig) -> None:
        self.config = config
        self.keep_turns = config.keep_turns  # Carried beside a summary.
        self.backstop = config.window  # A summary is forced here.

    def inputs(self) -> object:
        """What it reads from files. A run is not resumed with other ones."""
        return None

    def load(self) -> None:
        """Called before the job's first episode, so that a missing model shows at once."""

    async def after_step(self, state: State) -> Sequence[Message] | Summarize | None:
        """A new context, a request for a summary, or None to go on."""
        return None

    def rebuild(
        self, opening: Sequence[Message], turns: Sequence[Turn], summary: Message
    ) -> list[Message]:
        """The context after a summary."""
        return [*joined(opening, turns), summary]


def joined(opening: Sequence[Message], turns: Sequence[Turn]) -> list[Message]:
    return [*opening, *(message for turn in turns for message in turn)]


def as_text(messages: Sequence[Message]) -> str:
    """For a model that reads a trajectory, and takes no part in it."""
    parts = []
    for message in messages:
        calls = [
            "\n".join([f"{call.name}:", *(f"{key} = {v}" for key, v in call.arguments.items())])
            for call in message.calls
        ]
        speaker = {"assistant": "agent", "tool": "result"}.get(message.role, "note")
        parts.append("\n".join(filter(None, [f"[{speaker}]", message.content, *calls])))
    return "\n\n".join(parts)
