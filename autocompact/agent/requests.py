"""An episode's requests to the model: their seeds and limits, and their record in the journal."""

import logging
from contextlib import suppress
from functools import cache

from autocompact.agent.window import Window
from autocompact.config import ConversationConfig
from autocompact.episode import (
    Call,
    Message,
    Purpose,
    Reason,
    Stop,
    ToolCall,
    Trigger,
    calls_compact,
)
from autocompact.errors import Rejected, WindowExceeded
from autocompact.models.base import Reply, Session
from autocompact.models.helper import Helper
from autocompact.records.cost import Meter
from autocompact.records.journal import Journal
from autocompact.utils.hashing import derive_seed

log = logging.getLogger(__name__)
_DRAWS = 8  # Tries for a reply that does not compact, where the strategy holds compaction off.


class OverBudget(Exception):
    """Ends a strategy's work as soon as one of its calls has passed `limits.usd`."""


class Requests:
    """Sends one episode's requests. Each commits its reply to the journal, or why there is none."""

    def __init__(
        self,
        config: ConversationConfig,
        journal: Journal,
        session: Session,
        compressor: Helper,
        window: Window,
    ) -> None:
        self._config, self._journal, self._episode = config, journal, journal.episode
        self._session, self.compressor, self._window = session, compressor, window
        self._meter = Meter(self._episode, config)

    def is_over_budget(self) -> bool:
        """Return whether the episode has cost more than `limits.usd`."""
        budget = self._config.limits.usd
        return budget is not None and self._meter.total() > budget

    def limit_reached(self) -> Reason | None:
        """Return the limit on steps, tokens or time that ends the episode, if one does."""
        episode, limits = self._episode, self._config.limits
        if episode.steps >= limits.steps:
            return "step_limit"
        if limits.tokens and episode.output_tokens >= limits.tokens:
            return "token_limit"
        return "time_limit" if episode.command_seconds >= limits.seconds else None

    async def ask(
        self,
        purpose: Purpose,
        context: list[Message] | None,
        max_tokens: int,
        trigger: Trigger | None = None,
    ) -> None:
        """Ask the policy for an action or a summary. With no context, the window is full."""
        episode = self._episode
        # A strategy's own calls leave the seeds as they are, so that arms stay paired.
        seed = derive_seed(episode.start.seed, len(episode.exchanges) - episode.asides)
        if reason := self.limit_reached():  # A probe may have used up the tokens.
            self._journal.commit(Stop(reason))
            return
        try:
            reply = context and await self._sample(purpose, context, max_tokens, seed)
        except WindowExceeded as error:
            self._make_room(self._session.counter.size(context or ()) + max_tokens, error)
            return
        if context and reply:
            self._store(purpose, context, reply, trigger)
        else:
            self._journal.commit(Stop("window_full"))

    async def ask_aside(self, purpose: Purpose, context: list[Message]) -> None:
        """Make a strategy's own call: a probe of the policy, or a request to the compressor."""
        seed = derive_seed(self._episode.start.seed, "aside", len(self._episode.exchanges))
        reply, most = None, self._config.context.probe_tokens
        if purpose == "probe":
            with suppress(WindowExceeded):
                reply = await self._sample(purpose, context, most, seed)
        else:
            reply = await self.compressor.reply(context, seed)
        if reply:
            self._store(purpose, context, reply)
        if self.is_over_budget():
            raise OverBudget

    def _make_room(self, tokens: int, error: WindowExceeded) -> None:
        """Shrink the window after a server refused a request of so many tokens, by our estimate."""
        if not self._episode.exchanges:
            raise Rejected(f"the server has no room for the first request: {error}")
        if tokens < 0.8 * self._config.context.window and not self._window.has_shrunk:
            _warn_of_window(self._config.context.window)
        if not self._window.shrink(tokens):
            self._journal.commit(Stop("window_full"))

    async def _sample(
        self, purpose: Purpose, context: list[Message], max_tokens: int, seed: int
    ) -> Reply | None:
        """Return the policy's reply, or None if there is no room for one."""
        if most := self._config.limits.tokens:
            max_tokens = min(max_tokens, most - self._episode.output_tokens)
        if max_tokens < 1:
            return None
        if purpose != "action":
            return await self._session.reply(context, purpose, max_tokens, seed)
        if self._episode.must_compact:  # A fork may begin with a compaction that we make for it.
            call = Message("assistant", "harness", "", (ToolCall("compact"),))
            given = self._session.given(context, call)
            return given if given.usage.output <= max_tokens else None
        for draw in range(_DRAWS if self._window.strategy.holds else 1):
            drawn = derive_seed(seed, draw) if draw else seed
            reply = await self._session.reply(context, "action", max_tokens, drawn)
            if not calls_compact(reply.message):
                break
        return reply

    def _store(
        self, purpose: Purpose, context: list[Message], reply: Reply, trigger: Trigger | None = None
    ) -> None:
        call = Call(
            purpose=purpose,
            context=self._journal.refer(context),
            reply=self._journal.store(reply.message),
            finish=reply.finish,
            usage=reply.usage,
            seconds=reply.seconds,
            trigger=trigger,
            extends=reply.extends,
            prompt_ids=reply.prompt_ids,
        )
        self._journal.commit(call)


@cache
def _warn_of_window(window: int) -> None:
    log.warning("the server refuses requests well below context.window=%d: lower it", window)
