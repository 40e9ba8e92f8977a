"""A model as the judge: bounded retries, a spending cap, and no verdict paid for twice."""

import asyncio
import logging
from dataclasses import replace
from pathlib import Path

import msgspec

from autocompact.agent.review import Question, Verdict
from autocompact.collect.apis import Answer, Request, ask_chat, ask_responses
from autocompact.collect.ledger import NAME, Answered, Ledger
from autocompact.collect.protocol import Rules
from autocompact.collect.verdict_form import read_verdict, request_messages, verdict_schema
from autocompact.config import JudgeConfig
from autocompact.cost import price
from autocompact.episode import Usage
from autocompact.errors import InfrastructureError, Stopped, UserError
from autocompact.files import drop_cut_line
from autocompact.hashing import digest
from autocompact.policies.base import WindowExceeded
from autocompact.policies.endpoint import Endpoint, Unanswered
from autocompact.prompts import load_protocol

log = logging.getLogger(__name__)
type _Result = Verdict | tuple[Answer | None, str]  # Or else what came, and its fault.

_AGAIN = "That was no valid verdict: {}. Rule again on the agent's last proposal."


class ModelJudge:
    def __init__(self, config: JudgeConfig, rules: Rules, run: Path) -> None:
        self._config, self._rules = config, rules
        self._protocol = load_protocol(config.protocol).text
        self._endpoint = Endpoint(config)
        self._ask = ask_chat if config.api == "chat" else ask_responses
        self._ledger = Ledger(run, config.prices)
        drop_cut_line(run / NAME)
        self._flights: set[asyncio.Task[_Result]] = set()

    async def __call__(self, question: Question) -> Verdict:
        messages = request_messages(self._protocol, self._rules.context, question)
        key = digest(question.episode, question.turn, messages)
        if stored := self._ledger.verdicts.get(key):
            return stored
        schema = verdict_schema(question.tools)
        request = Request(messages, schema, self._config.max_tokens, digest(question.episode))
        for _ in range(self._config.attempts):
            # A token is at least a byte, and JSON spells a message at more length than a template.
            most = Usage(len(msgspec.json.encode([request.messages, schema])), request.max_tokens)
            await self._wait_for_room(most)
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
        return f"judge ${self._ledger.spend.usd:.2f}"

    async def close(self) -> None:
        if self._flights:
            log.info("waiting for %d verdicts that are being paid for", len(self._flights))
        await asyncio.gather(*self._flights, return_exceptions=True)
        await self._endpoint.close()

    async def _wait_for_room(self, most: Usage) -> None:
        """Requests under way count at their worst, so the cap is never passed."""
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

    async def _send(self, number: int, request: Request, question: Question) -> _Result:
        try:
            answer = await self._ask(self._endpoint, self._config, request)
        except Unanswered as error:
            return None, str(error)
        except (InfrastructureError, UserError, WindowExceeded) as error:
            self._ledger.add(Answered(number, Usage(0, 0)))  # A refusal costs nothing.
            kind = InfrastructureError if isinstance(error, WindowExceeded) else type(error)
            raise kind(f"the judge: {error}") from None
        try:
            if answer.ending != "stop":
                raise ValueError(f"the reply ended early ({answer.ending})")
            verdict = self._rules.checked(question, read_verdict(answer.text, question.point))
        except ValueError as fault:
            self._ledger.add(Answered(number, answer.usage, fault=str(fault)))
            return answer, str(fault)
        self._ledger.add(Answered(number, answer.usage, verdict))
        return verdict


def _amended(request: Request, answer: Answer, fault: str) -> Request:
    """Reasoning can use up the whole limit, so a cut reply gets twice the room."""
    if answer.ending == "length":
        return replace(request, max_tokens=2 * request.max_tokens)
    reply = [{"role": "assistant", "content": answer.text}] if answer.text.strip() else []
    advice = {"role": "user", "content": _AGAIN.format(fault)}
    return replace(request, messages=[*request.messages, *reply, advice])
