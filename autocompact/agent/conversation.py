"""The conversation: all that lies between an agent and its model."""

import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from autocompact.agent.requests import OverBudget, Requests
from autocompact.agent.review import Reviewer, question
from autocompact.agent.state import StepState
from autocompact.agent.window import Window
from autocompact.compaction import Strategy, Summarize
from autocompact.config import ConversationConfig
from autocompact.config.prompts import Prompts
from autocompact.episode import (
    Compaction,
    Episode,
    Exchange,
    Message,
    Review,
    Step,
    Stop,
    ToolCall,
    Trigger,
    View,
)
from autocompact.errors import UserError
from autocompact.models.base import Policy, clip
from autocompact.models.helper import Helper
from autocompact.records.journal import Journal
from autocompact.tools.base import check_call

# It is given a step and whether that step only read, and adds the work tree's changes to it.
type Recorder = Callable[[Step, bool], Awaitable[Step]]
NOT_RUN = "Not run, because another call in this reply is invalid."
HELD = "Not now. Go on with the task."
REWRITTEN = "Your context has been rewritten."


class Conversation:
    """Manages one episode's context, and gives an agent the replies that it must act on.

    An agent calls `next_reply`, runs the reply's calls, and gives their results to `answer`.
    In between, the conversation applies the strategy, answers `compact()`, asks for summaries,
    lets a judge review each reply, enforces the limits and writes the journal. It knows no sandbox.

    Each move is chosen from the journal alone, so a conversation can go on from any entry.
    """

    def __init__(
        self,
        config: ConversationConfig,
        journal: Journal,
        statement: str,
        prompts: Prompts,
        strategy: Strategy,
        policy: Policy,
        compressor: Helper,
        reviewer: Reviewer | None = None,
        recorder: Recorder | None = None,
        is_trained: bool = False,
    ) -> None:
        self._config, self._journal, self._prompts = config, journal, prompts
        self._strategy, self._reviewer, self._recorder = strategy, reviewer, recorder
        self._own_tools = {tool.name: tool for tool in strategy.all_tools}
        self._is_trained, self._acting_since = is_trained, 0.0
        self._session = policy.session(self.episode)
        self._counter = self._session.counter
        if not self.episode.context:
            self._show(prompts.opening(statement, strategy.offers_tool))
        self._window = Window(strategy, prompts, self._counter, self.episode.messages[:2])
        self._requests = Requests(config, journal, self._session, compressor, self._window)

    @property
    def episode(self) -> Episode:
        """All that has happened so far."""
        return self._journal.episode

    async def next_reply(self) -> Message | None:
        """Return the next reply that the agent must act on, or None once the episode has ended.

        Its calls fit their schemas, and those of the strategy's tools are left out. It may have
        no call at all. Follow it with `answer` or `refuse`.
        """
        while self.episode.reason is None:
            exchange = self.episode.pending
            if self._requests.is_over_budget():
                self._journal.commit(Stop("cost_limit"))
            elif exchange is None:
                with suppress(OverBudget):
                    await self._ask()
            elif self._reviewer and not exchange.review:
                await self._review(self._reviewer, exchange)
            elif exchange.call.trigger:
                self._apply_summary(exchange.call.trigger, exchange)
            elif refusal := self._refusal(exchange.reply):
                self._commit_refusal(refusal)
            else:
                self._acting_since, calls = time.monotonic(), self._agent_calls(exchange.reply)
                if calls or not exchange.reply.calls:
                    return replace(exchange.reply, calls=calls)
                await self.answer([])
        return None

    async def answer(
        self, results: Sequence[str], note: str = "", done: bool = False, read_only: bool = False
    ) -> None:
        """Complete a step with one result for each of the reply's calls, in their order.

        A `note` follows the results as a user's message. `done` ends the episode as submitted,
        and then the last calls may be left without a result. `read_only` promises that no file
        changed, which spares a look at the work tree.
        """
        reply = self._pending_reply()
        calls = self._agent_calls(reply)
        if len(results) > len(calls) or (len(results) < len(calls) and not done):
            raise UserError(f"the agent gave {len(results)} results for {len(calls)} calls")
        if not (reply.calls or note or done):
            raise UserError("the agent must answer a reply that has no call with a note")
        answers, rewritten = await self._with_own_answers(reply, results, done)
        messages = [*map(self._result, reply.calls, answers, strict=True)]
        messages += [Message("user", "harness", note)] if note else []
        summarize = [isinstance(each, Summarize) for each in answers]
        is_free = bool(answers) and all(summarize)
        step = Step(time.monotonic() - self._acting_since, is_free, any(summarize))
        if self._recorder and (calls or not reply.calls):
            step = await self._recorder(step, read_only)
        turn = self._show_turn(reply, messages, is_free)
        ending = [Stop("submitted")] if done else []
        if rewritten is None:
            self._journal.commit(step, *ending)
        else:
            self._journal.add(step)
            kept = [] if all(isinstance(each, list) for each in answers) else turn
            self._replace_context([*rewritten, *kept], "model", ending=ending)

    def refuse(self, reason: str) -> None:
        """Tell the model why nothing of its reply was run. That counts as a malformed step."""
        reply = self._pending_reply()
        results = [self._result(call, NOT_RUN) for call in reply.calls]
        self._commit_refusal([*results, Message("user", "harness", reason)])

    # Asking the model.

    async def _ask(self) -> None:
        """Make the next move: stop, rewrite the context, or ask for a summary or an action."""
        episode, window = self.episode, self._window
        if reason := self._requests.limit_reached():
            self._journal.commit(Stop(reason))
        elif episode.wants_compaction:
            await self._ask_for_summary(Summarize("model"))
        elif isinstance(move := await self._consult_strategy(), list):
            self._replace_context(move, "rule")
        elif move or window.is_full(episode.context):
            await self._ask_for_summary(move or Summarize("forced"))
        else:
            room = min(
                window.config.reply_limit, window.ceiling - self._counter.size(episode.context)
            )
            await self._requests.ask("action", episode.context, room)

    async def _consult_strategy(self) -> list[Message] | Summarize | None:
        """Return what the strategy makes of the latest step."""
        if self.episode.must_compact:
            return None if self._strategy.offers_tool else Summarize()
        if not self.episode.just_stepped or type(self._strategy).after_step is Strategy.after_step:
            return None
        move = await self._strategy.after_step(state := self._state(self.episode.context))
        if isinstance(move, Summarize):
            return move if move.after or not state.is_too_late() else None
        return None if move is None or [*move] == self.episode.context else state.checked(move)

    def _state(self, context: list[Message]) -> StepState:
        means = self._window, self._counter, self._requests
        return StepState(self._config, self._journal, context, *means, self._is_trained)

    async def _review(self, reviewer: Reviewer, exchange: Exchange) -> None:
        asked = question(self.episode, exchange, self._config.judge.continuation_turns)
        verdict, number = await reviewer(asked), None
        if verdict.corrects:
            correction = Message("assistant", "judge", verdict.content, verdict.calls)
            number = self._journal.store(self._session.adopt(correction))
        self._journal.commit(Review(asked.point, verdict.reason, number, verdict.off_track))

    # Compacting.

    async def _ask_for_summary(self, move: Summarize) -> None:
        settings, in_a_row = self._window.config, self.episode.compactions_in_a_row
        context = self._window.summary_context(self.episode.context, move.after)
        if in_a_row >= settings.compactions_in_a_row or (in_a_row and not context):
            self._journal.commit(Stop("compaction_loop"))
        else:
            await self._requests.ask("summary", context, settings.summary_limit, move.trigger)

    def _apply_summary(self, trigger: Trigger, summary: Exchange) -> None:
        """Go on from the summary. An unusable one leaves the history in place."""
        before, seen = self.episode.context, self.episode.resolve(summary.call.context)
        after = self._window.compacted(before, seen, summary.reply)
        refusal = Message("user", "harness", self._prompts.summary_rejected)
        self._replace_context(after or [*before, refusal], trigger, after is not None)

    def _replace_context(
        self,
        context: list[Message],
        trigger: Trigger,
        accepted: bool = True,
        ending: Sequence[Stop] = (),
    ) -> None:
        sizes = self._counter.size(self.episode.context), self._counter.size(context)
        self._show(context)
        self._journal.commit(Compaction(trigger, accepted, *sizes, self._window.limit), *ending)

    # Completing a step.

    def _pending_reply(self) -> Message:
        if self.episode.reason or not (exchange := self.episode.pending):
            raise UserError("the agent answered with no reply waiting: call next_reply() first")
        return exchange.reply

    def _agent_calls(self, reply: Message) -> tuple[ToolCall, ...]:
        return tuple(call for call in reply.calls if call.name not in self._own_tools)

    async def _with_own_answers(
        self, reply: Message, results: Sequence[str], done: bool
    ) -> tuple[list[str | list[Message] | Summarize], list[Message] | None]:
        """Return an answer to each call, and the new context if a strategy's tool made one."""
        answers: list[str | list[Message] | Summarize] = []
        waiting, rewritten = [*results], None
        for call in reply.calls:
            if done and not waiting:
                answers.append("Not run.")
            elif tool := self._own_tools.get(call.name):
                state = self._state(rewritten or self.episode.context)
                found = await tool.run(state, **call.arguments)
                if not isinstance(found, str | Summarize):
                    found = rewritten = state.checked(found)
                answers.append(found)
            else:
                answers.append(waiting.pop(0))
        return answers, rewritten

    def _refusal(self, reply: Message) -> list[Message]:
        """Return the answer to a malformed reply, none of which may run. A valid one has none."""
        if reply.problem:
            return [Message("user", "harness", reply.problem)]
        faults = [check_call(call, self.episode.start.tools) for call in reply.calls]
        if self._strategy.holds and reply.author != "harness":
            pairs = zip(reply.calls, faults, strict=True)
            faults = [HELD if call.name == "compact" else fault for call, fault in pairs]
        return [
            self._result(call, f"Error: {fault}" if fault else NOT_RUN)
            for call, fault in zip(reply.calls, faults, strict=True)
            if any(faults)
        ]

    def _commit_refusal(self, messages: list[Message]) -> None:
        self._show_turn(self._pending_reply(), messages)
        self._journal.commit(Step(0.0, invalid=True))

    def _result(self, call: ToolCall, answer: str | list[Message] | Summarize) -> Message:
        if isinstance(answer, Summarize):
            answer = self._prompts.compacting
        text = answer if isinstance(answer, str) else REWRITTEN
        content = clip(self._counter, text, self._config.context.observation_limit)
        return Message("tool", "tool", content, call_id=call.id)

    def _show_turn(
        self, reply: Message, results: list[Message], is_free: bool = False
    ) -> list[Message]:
        """Add a reply and its results to the context, and return them as the model sees them."""
        earlier, context = len(self.episode.context), [*self.episode.context, reply, *results]
        if results:
            if not is_free and (footer := self._strategy.footer(self.episode.steps + 1)):
                context[-1] = replace(context[-1], content=context[-1].content + footer)
            context = self._window.with_usage(context)
        self._show(context)
        return context[earlier:]

    def _show(self, context: list[Message]) -> None:
        self._journal.add(View(self._journal.refer(context)))
