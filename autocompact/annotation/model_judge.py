"""A model as the judge: bounded retries, a spending cap, and no verdict paid for twice."""

import asyncio
import logging
from dataclasses import replace
from pathlib import Path

import msgspec

from autocompact.agent.review import Question, Verdict
from autocompact.annotation.ledger import NAME, Answered, Ledger
from autocompact.annotation.protocol import COMPACT, Rules
from autocompact.annotation.verdict_form import read_verdict, request_messages, verdict_schema
from autocompact.config import RolloutConfig
from autocompact.config.prompts import load_protocol
from autocompact.episode import Message, Usage
from autocompact.errors import InfrastructureError, Rejected, Stopped, UserError, WindowExceeded
from autocompact.models.client import Client
from autocompact.models.completion import Ask, Completion
from autocompact.models.endpoint import Unanswered
from autocompact.records.cost import price
from autocompact.tasks.load import count_tasks
from autocompact.utils.files import drop_cut_line
from autocompact.utils.hashing import digest

log = logging.getLogger(__name__)
type _Result = Verdict | tuple[Completion | None, str]  # A verdict, or any reply and its fault.

_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_AGAIN = "That was no valid verdict: {}. Rule again on the agent's last proposal."
# The cost estimate uses the means of 18 public runs of coding agents on SWE-bench and SWE-Gym, in
# Qwen's tokens.
_TURNS = 45
_TOKENS_PER_TURN = 830
# These two lengths are assumed.
_OPENING_TOKENS = 1500
_VERDICT_TOKENS = 500


class ModelJudge:
    """Asks a model for each verdict, and asks again after a reply that is not a valid one."""

    def __init__(self, config: RolloutConfig, rules: Rules) -> None:
        self._config, self._rules = config.judge, rules
        self._protocol, self._edition = load_protocol(config).text, config.edition
        self._client = Client(config.judge, "judge")
        self._ledger = Ledger(Path(config.out), config.judge.prices)
        drop_cut_line(Path(config.out, NAME))
        self._flights: set[asyncio.Task[_Result]] = set()

    async def __call__(self, question: Question) -> Verdict:
        """Return the stored verdict on this question, or else ask the model for one."""
        if self._edition == 1:  # The first edition of the protocol gave no context sizes.
            question = msgspec.structs.replace(question, sizes=[None] * len(question.sizes))
        messages = request_messages(self._protocol, self._rules.context, question)
        key = digest(question.episode, question.turn, [message.as_chat() for message in messages])
        if stored := self._ledger.verdicts.get(key):
            return stored
        request = Ask(
            messages=messages,
            max_tokens=self._config.max_tokens,
            schema=verdict_schema(question.tools),
            temperature=self._config.temperature,
            reasoning_effort=self._config.reasoning_effort,
            cache_key=digest(question.episode),
        )
        for _ in range(self._config.attempts):
            await self._wait_for_room(most := self._most(request))
            number = self._ledger.send(question.episode, question.turn, key, most)
            flight = asyncio.create_task(self._send(number, request, question))
            self._flights.add(flight)
            flight.add_done_callback(self._flights.discard)
            # When the job stops, `close` still takes in the replies that are being paid for.
            result = await asyncio.shield(flight)
            if isinstance(result, Verdict):
                return result
            answer, fault = result
            request = _amended(request, answer, fault) if answer else request
        raise InfrastructureError(f"the judge gave no valid verdict: {fault}")

    def progress(self) -> str:
        """Return the confirmed spending so far."""
        return f"judge ${self._ledger.spend.usd:.2f}"

    async def close(self) -> None:
        """Wait for the requests that are being paid for, and close the client."""
        if self._flights:
            log.info("waiting for %d verdicts that are being paid for", len(self._flights))
        await asyncio.gather(*self._flights, return_exceptions=True)
        await self._client.close()

    def _most(self, request: Ask) -> Usage:
        """Return the most that a request can be charged."""
        # Bytes of JSON bound the tokens: a token is at least a byte, and a template is shorter.
        chats = [message.as_chat() for message in request.messages]
        stated = [self._config.request.get(name) for name in _LIMIT_FIELDS]
        limits = [request.max_tokens, *(limit for limit in stated if isinstance(limit, int))]
        return Usage(len(msgspec.json.encode([chats, request.schema])), max(limits))

    async def _wait_for_room(self, most: Usage) -> None:
        """Wait until a request fits under `judge.max_usd`, or stop the job if it never will.

        Requests under way count at their highest possible cost, so the cap is never passed.
        """
        cap, spend = self._config.max_usd, self._ledger.spend
        needed = price(most, self._config.prices)
        while cap is not None and spend.usd + spend.unconfirmed_usd + needed > cap:
            if not self._flights:
                raise Stopped(
                    f"judge.max_usd={cap:g} is reached: ${spend.usd:.2f} is spent, up to "
                    f"${spend.unconfirmed_usd:.2f} is unconfirmed, and the next verdict may cost "
                    f"${needed:.2f}. Finished work is kept: raise the cap to go on"
                )
            await asyncio.wait(self._flights, return_when=asyncio.FIRST_COMPLETED)

    async def _send(self, number: int, request: Ask, question: Question) -> _Result:
        """Send one request, record its result in the ledger, and return the verdict or fault."""
        try:
            answer = await self._client.complete(request)
        except Unanswered as error:
            return None, str(error)
        except (InfrastructureError, UserError, WindowExceeded) as error:
            self._ledger.add(Answered(number, Usage(0, 0)))  # A refusal costs nothing.
            kind = Rejected if isinstance(error, WindowExceeded) else type(error)
            raise kind(f"the judge: {error}") from None
        try:
            if answer.ending != "stop":
                raise ValueError(f"the reply ended early ({answer.ending})")
            verdict = read_verdict(answer.message.content, question.point)
            if self._edition == 1 and verdict.calls == COMPACT:  # There, compact() had no text.
                verdict = Verdict(verdict.reason, calls=COMPACT)
            verdict = self._rules.checked(question, verdict)
        except ValueError as fault:
            self._ledger.add(Answered(number, answer.usage, fault=str(fault)))
            return answer, str(fault)
        self._ledger.add(Answered(number, answer.usage, verdict))
        return verdict


def _amended(request: Ask, answer: Completion, fault: str) -> Ask:
    """Return the request for another try, which tells the judge what was wrong.

    A reply that was cut off gets twice the room instead, as reasoning can use up the whole limit.
    """
    if answer.ending == "length":
        return replace(request, max_tokens=2 * request.max_tokens)
    text = answer.message.content
    reply = [Message("assistant", "judge", text)] if text.strip() else []
    advice = Message("user", "harness", _AGAIN.format(fault))
    return replace(request, messages=[*request.messages, *reply, advice])


def estimate(config: RolloutConfig, repeats: int) -> list[str]:
    """Return sentences that estimate the judge's cost for a collection.

    The estimate assumes no compaction, which would shorten the requests.
    """
    judge, episodes = config.judge, count_tasks(config.tasks)[0] * repeats
    fixed = len(load_protocol(config).text) // 4
    turns, reply = min(_TURNS, config.limits.steps), min(_VERDICT_TOKENS, judge.max_tokens)
    sizes = [
        fixed + min(config.context.window, _OPENING_TOKENS + turn * _TOKENS_PER_TURN)
        for turn in range(1, turns + 1)
    ]
    warm = [Usage(size, reply, seen) for size, seen in zip(sizes, [0, *sizes], strict=False)]
    cold = [Usage(size, reply) for size in sizes]
    with_cache, without = (episodes * sum(price(u, judge.prices) for u in s) for s in (warm, cold))
    cap = "none" if judge.max_usd is None else f"${judge.max_usd:,.2f}"
    spent = Ledger(Path(config.out), judge.prices).spend.usd
    return [
        f"Estimated judge cost: ${with_cache:,.2f}, or ${without:,.2f} if its cache never hits.",
        f"That is {episodes} episodes of {turns} verdicts, at judge.prices, with "
        f"{_TOKENS_PER_TURN} new input and {reply} output tokens each.",
        f"Spent so far: ${spent:,.2f}. Cap (judge.max_usd): {cap}.",
    ]
