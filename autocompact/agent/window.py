"""Fits an episode's requests into the context window."""

from collections.abc import Sequence

from msgspec import structs

from autocompact.compaction import Strategy
from autocompact.config.prompts import SUMMARY_HEADING, Prompts
from autocompact.episode import CUT_OFF, Message, only_compacts, split_turns
from autocompact.errors import UserError
from autocompact.models.base import TokenCounter, clip
from autocompact.models.formats.calls import split_at_call

_SHRINK = 0.85


class Window:
    """Decides each request's room, when the context is full, and what a summary leaves of it."""

    def __init__(
        self, strategy: Strategy, prompts: Prompts, counter: TokenCounter, opening: list[Message]
    ) -> None:
        self.strategy, self._prompts, self._counter = strategy, prompts, counter
        self._opening = opening
        self.config, self.has_shrunk = strategy.config, False
        self.forces = strategy.always_forces or self.config.force_at is not None
        self._set_limits()

    def shrink(self, refused: int) -> bool:
        """Shrink the window below a request of `refused` tokens, which the server found too long.

        Returns False if the strategy cannot summarize, so that the episode must end.
        """
        if not (self.forces or (self.strategy.offers_tool and not self.strategy.holds)):
            return False
        window = int(_SHRINK * min(self.config.window, refused))
        self.config, self.has_shrunk = structs.replace(self.config, window=window), True
        self.forces = True
        self._set_limits()
        return True

    def _set_limits(self) -> None:
        config, strategy = self.config, self.strategy
        # An action's input plus output stays below the ceiling, so a summary always has room.
        self.ceiling, request = config.window, 0
        if self.forces or self.strategy.offers_tool:
            request = self._request_tokens()
            self.ceiling -= request + config.summary_limit
        # Forced compaction fires while a useful reply would still fit, and so would its request.
        self._threshold = (config.force_at or config.window) - request
        self.trigger = min(
            self._threshold, strategy.backstop, self.ceiling - config.reply_limit // 4
        )

    @property
    def limit(self) -> int:
        """The size at which the context is full."""
        return self.trigger if self.forces else self.ceiling

    def check_opening(self, task: str) -> None:
        """Refuse a task whose prompt alone fills the context."""
        size = self._counter.size(self._opening)
        if size >= self.trigger:
            causes = {self.strategy.backstop: "backstop", self._threshold: "force_at"}
            key = causes.get(self.trigger, "window")
            raise UserError(
                f"context.{key}={getattr(self.config, key)} leaves no room to work on {task}: "
                f"its prompt takes {size} tokens, and must stay under {max(self.trigger, 0)}"
            )

    def is_full(self, context: Sequence[Message]) -> bool:
        """Return whether the context is so large that a summary is forced."""
        return self.forces and self._counter.size(context) >= self.trigger

    def fits(self, context: Sequence[Message], max_tokens: int) -> bool:
        """Return whether the context leaves room for a reply of `max_tokens`."""
        return self._counter.size(context) <= self._room(max_tokens)

    def with_usage(self, context: list[Message]) -> list[Message]:
        """Return the context with its size noted at the end, if `context.show_usage` is on."""
        if not self.config.show_usage:
            return context
        note = f"\n[context: {self._counter.size(context)} of {self.limit} tokens]"
        return [*context[:-1], structs.replace(context[-1], content=context[-1].content + note)]

    def summary_context(
        self, context: list[Message], probe: Sequence[Message] = ()
    ) -> list[Message] | None:
        """Return the live context followed by the request for a summary, or None if none fits."""
        request = Message("user", "harness", self._prompts.summary_request)
        if probe and self.fits([*context, *probe, request], self.config.summary_limit):
            return [*context, *probe, request]
        room = self._room(self.config.summary_limit)
        turns = split_turns(context)[1]
        latest = turns[-1] if turns else []
        earlier = context[: len(context) - len(latest)]
        cap = self.config.observation_limit
        # The model has not seen the latest results yet, so cutting them rewrites nothing.
        while (excess := self._counter.size([*earlier, *latest, request]) - room) > 0:
            if not latest:  # Where sizes are estimates, earlier turns may be too long as well.
                return self.summary_context(earlier) if turns else None
            sizes = [self._counter.count(m.content) for m in latest if m.role == "tool"]
            cap = min(cap, max(sizes, default=0)) - max(1, excess // max(1, len(sizes)))
            latest = [self._cut(message, cap) for message in turns[-1]] if cap > 0 else []
        return [*earlier, *latest, request]

    def compacted(
        self, context: Sequence[Message], seen: Sequence[Message], reply: Message
    ) -> list[Message] | None:
        """Return the context after a summary of `seen`, or None if the reply is no summary."""
        if not (text := summary_in(reply)):
            return None
        content = self._prompts.carried_summary.replace("{summary}", text)
        summary = Message("user", "compressor", content)
        known = set(seen)
        # The new summary takes the place of older ones, and of the turn that asked for it.
        turns = split_turns([m for m in context if (m.role, m.author) != ("user", "compressor")])[1]
        turns = [turn for turn in turns if not only_compacts(turn[0])]
        unseen = sum(
            not known.issuperset(turn) for turn in turns
        )  # The summary cannot cover these.
        for kept in range(min(len(turns), max(self.strategy.keep_turns, unseen)), -1, -1):
            rebuilt = self.strategy.rebuild(self._opening, turns[len(turns) - kept :], summary)
            if rebuilt[-1] is summary:
                rebuilt = self.with_usage(rebuilt)
            if self._counter.size(rebuilt) < self.trigger:
                break
        return rebuilt

    def _room(self, max_tokens: int) -> int:
        """Return the most input tokens that a request with such a reply may have."""
        return min(self.config.window - max_tokens, self.config.force_at or self.config.window)

    def _cut(self, message: Message, tokens: int) -> Message:
        if message.role != "tool":
            return message
        content = clip(self._counter, message.content, tokens)
        return message if content == message.content else structs.replace(message, content=content)

    def _request_tokens(self) -> int:
        """Return the tokens that a `compact()` turn and the request for a summary add."""
        asking = [
            Message("assistant", "harness", ""),
            Message("tool", "tool", self._prompts.compacting, call_id=""),
            Message("user", "harness", self._prompts.summary_request),
        ]
        return self._counter.size(self._opening + asking) - self._counter.size(self._opening)


def summary_in(reply: Message) -> str | None:
    """Return the summary in a reply, under its heading.

    Text beside a call is more likely a remark on that call, so it needs the heading itself.
    """
    prose, written_call = split_at_call(reply.content)
    text = prose.strip()
    if reply.calls or written_call or reply.problem not in (None, CUT_OFF):
        text = "".join(text.partition(SUMMARY_HEADING)[1:])
    if not text.removeprefix(SUMMARY_HEADING) or text.startswith("<tool_call>"):
        return None
    return text if text.startswith(SUMMARY_HEADING) else f"{SUMMARY_HEADING}\n{text}"
