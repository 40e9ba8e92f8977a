"""What a strategy sees and may do after a step, and the check on what it returns."""

from collections.abc import Sequence

from msgspec import structs

from autocompact.agent.requests import Requests
from autocompact.agent.window import Window
from autocompact.config import ConversationConfig
from autocompact.episode import ASIDES, Message, ProbeVerdict, Purpose, Ruling, split_turns
from autocompact.errors import UserError
from autocompact.models.base import TokenCounter
from autocompact.records.cost import payback_calls
from autocompact.records.journal import Journal


class StepState:
    """The `State` that a strategy and its tools are given."""

    def __init__(
        self,
        config: ConversationConfig,
        journal: Journal,
        context: Sequence[Message],
        window: Window,
        counter: TokenCounter,
        requests: Requests,
        is_trained: bool,
    ) -> None:
        self._config, self._journal, self._episode = config, journal, journal.episode
        self._window, self._requests, self._is_trained = window, requests, is_trained
        self.size, self.count = counter.size, counter.count
        episode = journal.episode
        self.context, self.history = [*context], [[*turn] for turn in episode.history]
        self.opening, self.turns = split_turns(self.context)
        since = episode.steps_since_compaction
        self.steps_since_compaction = episode.steps if since is None else since
        self._next = len(episode.exchanges)  # Calls from here on were made for this step.
        while episode.exchanges[self._next - 1].call.purpose in ASIDES:
            self._next -= 1

    def is_too_late(self, probed: bool = False) -> bool:
        """Return whether the tail guard is on, and too few steps are left for a summary to pay."""
        config, context = self._config, self._config.context
        if not context.tail_guard:
            return False
        lengths = self.size(self._episode.context), context.summary_limit
        kept, verdict = self.size(self.opening[:2]), context.probe_tokens if probed else None
        needed = payback_calls(config.prices, *lengths, kept, verdict)
        return config.limits.steps - self._episode.steps < needed

    async def probe(self, question: str) -> tuple[Message, Message] | None:
        """Ask the policy a question that stays out of the context, if there is room for it."""
        context = [*self._episode.context, Message("user", "harness", question)]
        fits = self._window.fits(context, self._config.context.probe_tokens)
        if not fits or self._window.is_full(self._episode.context):
            return None
        return await self._call("probe", context)

    def record(self, verdict: ProbeVerdict) -> None:
        """Store the latest probe's verdict in the journal."""
        self._journal.add(Ruling(self._next - 1, verdict))

    async def compress(self, instructions: str, text: str) -> str:
        """Return the compressor's reply, or an empty text if there is none."""
        answered = await self._call(
            "compress", self._requests.compressor.request(instructions, text)
        )
        return answered[1].content.strip() if answered else ""

    async def _call(
        self, purpose: Purpose, context: list[Message]
    ) -> tuple[Message, Message] | None:
        """Return a request's last message and its reply. A stored call is not made again."""
        if self._is_trained:
            raise UserError(
                "a strategy that calls a model of its own accord is for evaluation only"
            )
        if self._episode.pending:
            raise UserError("a strategy can call a model from `after_step`, but not from a tool")
        exchanges = self._episode.exchanges
        if self._next == len(exchanges):
            await self._requests.ask_aside(purpose, context)
        if self._next == len(exchanges):  # The endpoint found it too long.
            return None
        exchange, self._next = exchanges[self._next], self._next + 1
        return self._episode.resolve(exchange.call.context)[-1], exchange.reply

    def checked(self, context: Sequence[Message]) -> list[Message]:
        """Return a strategy's new context, or refuse one that a model could not be sent.

        A reply that the strategy changed loses its token ids, as they belong to the old text.
        """
        opening, turns = split_turns(context)
        fault = None
        if opening[:2] != self._episode.messages[:2]:
            fault = "does not begin with the system prompt and the task"
        for reply, *rest in ([self._episode.messages[0], *opening], *turns):
            answers = [message.call_id for message in rest[: len(reply.calls)]]
            stray = any(message.role == "tool" for message in rest[len(reply.calls) :])
            if stray or answers != [call.id for call in reply.calls]:
                fault = "parts a tool call from its result"
        if fault:
            raise UserError(f"{self._config.context.strategy} returned a context that {fault}")
        return [
            structs.replace(message, ids=None, logprobs=None, versions=None, native=None)
            if (message.ids or message.native) and self._episode.number(message) is None
            else message
            for message in context
        ]
