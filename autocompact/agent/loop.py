"""The agent loop. Each move is chosen from the journal alone, so it can start at any entry."""

import logging
import time
from contextlib import suppress
from functools import cache

from msgspec.structs import replace

from autocompact.agent import tools
from autocompact.agent.reading import only_reads
from autocompact.agent.review import Reviewer, question
from autocompact.agent.state import StepState
from autocompact.agent.window import Window, calls_compact, only_compacts
from autocompact.compaction import Strategy, Summarize, find_strategy
from autocompact.config import Config
from autocompact.cost import Meter
from autocompact.deltas import WORTH_BYTES, delta_between
from autocompact.environments.workspace import Workspace
from autocompact.episode import (
    EVERYTHING,
    Call,
    Compaction,
    Exchange,
    Message,
    Purpose,
    Reason,
    Review,
    Step,
    Stop,
    ToolCall,
    Trigger,
    View,
)
from autocompact.errors import Rejected, WindowExceeded
from autocompact.hashing import derive_seed
from autocompact.journal import Journal
from autocompact.policies.base import Policy, Reply, clip
from autocompact.policies.helper import Helper
from autocompact.prompts import Prompts

log = logging.getLogger(__name__)

NO_CALL = "Your reply called no tool. Call one, or call submit() if you are done."
NOT_RUN = "Not run, because another call in this reply is invalid."
HELD = "Not now. Go on with the task."
_NAMES_LEFT_OUT = 20
_DRAWS = 8  # For a reply that does not compact, where compaction is held off.


class _OverBudget(Exception):
    """Ends a strategy's work in the middle."""


@cache
def _warn_of_window(window: int) -> None:
    log.warning("the server refuses requests well below context.window=%d: lower it", window)


class Agent:
    def __init__(
        self,
        config: Config,
        prompts: Prompts,
        journal: Journal,
        statement: str,
        policy: Policy,
        compressor: Helper,
        reviewer: Reviewer | None = None,
    ) -> None:
        self._config, self._prompts, self._reviewer = config, prompts, reviewer
        self._journal, self._episode, self._compressor = journal, journal.episode, compressor
        self._session = policy.session(self._episode)
        self._ruler = self._session.ruler
        self._strategy = find_strategy(config.context.strategy)(config.context)
        self._meter = Meter(self._episode, config)
        if not self._episode.context:
            self._show(prompts.opening(statement, self._strategy.offers_tool))
        self._window = Window(self._strategy, prompts, self._ruler, self._episode.messages[:2])

    async def run(self, workspace: Workspace) -> None:
        episode = self._episode
        while episode.reason is None:
            exchange = episode.pending
            if self._is_over_budget():
                self._journal.commit(Stop("cost_limit"))
            elif exchange is None:
                with suppress(_OverBudget):
                    await self._ask()
            elif self._reviewer and not exchange.review:
                await self._review(self._reviewer, exchange)
            elif exchange.call.trigger:
                self._compact(exchange.call.trigger, exchange)
            else:
                await self._act(exchange.reply, workspace)

    async def _ask(self) -> None:
        episode, window = self._episode, self._window
        if reason := self._limit_reached():
            self._journal.commit(Stop(reason))
        elif episode.wants_compaction:
            await self._ask_for_summary(Summarize("model"))
        elif isinstance(move := await self._consult(), list):
            self._replace_context(move, "rule")
        elif move or window.is_full(episode.context):
            await self._ask_for_summary(move or Summarize("forced"))
        else:
            room = window.ceiling - self._ruler.size(episode.context)
            await self._call("action", episode.context, min(window.config.reply_limit, room))

    async def _consult(self) -> list[Message] | Summarize | None:
        """What the strategy makes of the latest step."""
        if self._episode.must_compact:
            return None if self._strategy.offers_tool else Summarize()
        if not self._episode.just_stepped or type(self._strategy).after_step is Strategy.after_step:
            return None
        means = self._window, self._ruler, self._compressor, self._aside
        state = StepState(self._config, self._journal, *means)
        move = await self._strategy.after_step(state)
        if isinstance(move, Summarize):
            return move if move.after or not state.is_too_late() else None
        return None if move is None or [*move] == self._episode.context else state.checked(move)

    async def _ask_for_summary(self, move: Summarize) -> None:
        settings, in_a_row = self._window.config, self._episode.compactions_in_a_row
        context = self._window.summary_context(self._episode.context, move.after)
        if in_a_row >= settings.compactions_in_a_row or (in_a_row and not context):
            self._journal.commit(Stop("compaction_loop"))
        else:
            await self._call("summary", context, settings.summary_limit, move.trigger)

    def _is_over_budget(self) -> bool:
        budget = self._config.limits.usd
        return budget is not None and self._meter.total() > budget

    def _limit_reached(self) -> Reason | None:
        episode, limits = self._episode, self._config.limits
        if episode.steps >= limits.steps:
            return "step_limit"
        if limits.tokens and episode.output_tokens >= limits.tokens:
            return "token_limit"
        return "time_limit" if episode.command_seconds >= limits.seconds else None

    async def _call(
        self,
        purpose: Purpose,
        context: list[Message] | None,
        max_tokens: int,
        trigger: Trigger | None = None,
    ) -> None:
        episode = self._episode
        # A strategy's own calls leave the seeds as they are, so that arms stay paired.
        seed = derive_seed(episode.start.seed, len(episode.exchanges) - episode.asides)
        if reason := self._limit_reached():  # A probe may have used up the tokens.
            self._journal.commit(Stop(reason))
            return
        try:
            reply = context and await self._sample(purpose, context, max_tokens, seed)
        except WindowExceeded as error:
            self._overflowed(self._ruler.size(context or ()) + max_tokens, error)
            return
        if context and reply:
            self._store(purpose, context, reply, trigger)
        else:
            self._journal.commit(Stop("window_full"))

    def _overflowed(self, tokens: int, error: WindowExceeded) -> None:
        """Make room after a server refused a request of so many tokens, by our estimate."""
        if not self._episode.exchanges:
            raise Rejected(f"the server has no room for the first request: {error}")
        if tokens < 0.8 * self._config.context.window and not self._window.has_shrunk:
            _warn_of_window(self._config.context.window)
        if not self._window.shrink(tokens):
            self._journal.commit(Stop("window_full"))

    async def _aside(self, purpose: Purpose, context: list[Message]) -> None:
        seed = derive_seed(self._episode.start.seed, "aside", len(self._episode.exchanges))
        reply, most = None, self._config.context.probe_tokens
        if purpose == "probe":
            with suppress(WindowExceeded):
                reply = await self._sample(purpose, context, most, seed)
        else:
            reply = await self._compressor.reply(context, seed)
        if reply:
            self._store(purpose, context, reply)
        if self._is_over_budget():
            raise _OverBudget

    async def _sample(
        self, purpose: Purpose, context: list[Message], max_tokens: int, seed: int
    ) -> Reply | None:
        """None if there is no room for it."""
        if most := self._config.limits.tokens:
            max_tokens = min(max_tokens, most - self._episode.output_tokens)
        if max_tokens < 1:
            return None
        if purpose == "action":
            return await self._action(context, max_tokens, seed)
        return await self._session.reply(context, purpose, max_tokens, seed)

    async def _action(self, context: list[Message], max_tokens: int, seed: int) -> Reply | None:
        if self._episode.must_compact:
            call = Message("assistant", "harness", "", (ToolCall("compact"),))
            given = self._session.given(context, call)
            return given if given.usage.output <= max_tokens else None
        for draw in range(_DRAWS if self._strategy.holds else 1):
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

    async def _review(self, reviewer: Reviewer, exchange: Exchange) -> None:
        asked = question(self._episode, exchange, self._config.judge.continuation_turns)
        verdict, number = await reviewer(asked), None
        if verdict.corrects:
            correction = Message("assistant", "judge", verdict.content, verdict.calls)
            number = self._journal.store(self._session.adopt(correction))
        self._journal.commit(Review(asked.point, verdict.reason, number, verdict.off_track))

    def _compact(self, trigger: Trigger, summary: Exchange) -> None:
        before, seen = self._episode.context, self._episode.resolve(summary.call.context)
        after = self._window.compacted(before, seen, summary.reply)
        refusal = Message("user", "harness", self._prompts.summary_rejected)
        self._replace_context(after or [*before, refusal], trigger, after is not None)

    def _replace_context(
        self, context: list[Message], trigger: Trigger, accepted: bool = True
    ) -> None:
        sizes = self._ruler.size(self._episode.context), self._ruler.size(context)
        self._show(context)
        self._journal.commit(Compaction(trigger, accepted, *sizes, self._window.limit))

    async def _act(self, reply: Message, workspace: Workspace) -> None:
        if refusal := self._refuse(reply):
            self._show_turn(reply, refusal)
            self._journal.commit(Step(0.0, invalid=True))
            return
        began, results, names = time.monotonic(), [], set()
        for call in reply.calls:
            text = "Not run." if "submit" in names else await self._execute(call, workspace)
            await workspace.check_disk(text)
            results.append(self._result(call, text))
            names.add(call.name)
        seconds = time.monotonic() - began
        only_read = workspace.is_still and all(map(only_reads, reply.calls))
        step = Step(seconds, only_compacts(reply), "compact" in names)
        if not (only_read or only_compacts(reply)):
            step = await self._with_changes(step, workspace)
        self._show_turn(reply, results)
        self._journal.commit(step, *([Stop("submitted")] if "submit" in names else []))

    async def _with_changes(self, step: Step, workspace: Workspace) -> Step:
        """Return the step, with whatever is new in the work tree."""
        before, patch = self._episode.patch, await workspace.patch()
        left_out = EVERYTHING if patch is None else tuple(workspace.left_out[:_NAMES_LEFT_OUT])
        if left_out != self._episode.left_out:
            step = replace(step, left_out=left_out)
        if (patch := patch or b"") == before:
            return step
        if min(len(before), len(patch)) < WORTH_BYTES:
            return replace(step, patch=patch)
        return replace(step, delta=delta_between(before, patch))

    def _refuse(self, reply: Message) -> list[Message]:
        """The answer to a reply of which nothing may run. Empty for a valid one."""
        if reply.problem or not reply.calls:
            return [Message("user", "harness", reply.problem or NO_CALL)]
        faults = [tools.check_call(call, self._episode.start.tools) for call in reply.calls]
        if self._strategy.holds and reply.author != "harness":
            pairs = zip(reply.calls, faults, strict=True)
            faults = [HELD if call.name == "compact" else fault for call, fault in pairs]
        return [
            self._result(call, f"Error: {fault}" if fault else NOT_RUN)
            for call, fault in zip(reply.calls, faults, strict=True)
            if any(faults)
        ]

    async def _execute(self, call: ToolCall, workspace: Workspace) -> str:
        if call.name in ("bash", "edit"):
            return await tools.run(call, workspace.sandbox, self._config.limits.command_seconds)
        return self._prompts.compacting if call.name == "compact" else "Submitted."

    def _result(self, call: ToolCall, text: str) -> Message:
        content = clip(self._ruler, text, self._config.context.observation_limit)
        return Message("tool", "tool", content, call_id=call.id)

    def _show_turn(self, reply: Message, results: list[Message]) -> None:
        self._show(self._window.with_usage([*self._episode.context, reply, *results]))

    def _show(self, context: list[Message]) -> None:
        self._journal.add(View(self._journal.refer(context)))
