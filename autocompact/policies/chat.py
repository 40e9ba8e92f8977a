"""Any OpenAI-compatible chat API. It gives no token ids, so sizes are estimates."""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any

from msgspec import Raw, Struct, structs
from msgspec.json import encode

from autocompact.config import PolicyConfig
from autocompact.episode import Episode, Message, Purpose, ToolCall, Usage
from autocompact.errors import InfrastructureError
from autocompact.formats.calls import MalformedCall, json_arguments
from autocompact.policies.base import CUT_OFF, Reply
from autocompact.policies.endpoint import Endpoint
from autocompact.policies.estimate import Estimator


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] = ""


class _ToolCall(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct):
    content: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(Struct):
    message: _Message
    finish_reason: str | None = None


class ChatPolicy:
    vocabulary = None

    def __init__(self, config: PolicyConfig) -> None:
        self.endpoint = Endpoint(config)
        # Reasoning models refuse these fields, so they are sent only where the recipe sets them.
        sampling = {"temperature": config.temperature, "top_p": config.top_p}
        self.sampling = {key: value for key, value in sampling.items() if value is not None}

    def session(self, episode: Episode) -> ChatSession:
        return ChatSession(self, episode)

    async def close(self) -> None:
        await self.endpoint.close()


class ChatSession:
    def __init__(self, policy: ChatPolicy, episode: Episode) -> None:
        self._policy, self._episode = policy, episode
        self.ruler = Estimator(episode)
        self._spelled = cache(lambda message: Raw(encode(message.as_chat(json.dumps))))

    def adopt(self, correction: Message) -> Message:
        return structs.replace(correction, calls=self._with_ids(correction.calls))

    def given(self, context: Sequence[Message], message: Message) -> Reply:
        message = self.adopt(message)
        return Reply(message, "stop", self._estimated(context, message), 0.0)

    def _estimated(self, context: Sequence[Message], reply: Message) -> Usage:
        return Usage(self.ruler.size(context), self.ruler.message_size(reply))

    async def reply(
        self, context: Sequence[Message], purpose: Purpose, max_tokens: int, seed: int
    ) -> Reply:
        body = self._policy.sampling | {
            "messages": [*map(self._spelled, context)],
            "max_completion_tokens": max_tokens,
            "seed": seed % 2**31,
        }
        if tools := self._episode.start.tools:
            body |= {"tools": tools, "tool_choice": "auto" if purpose == "action" else "none"}
        choice, usage, seconds = await self._policy.endpoint.complete(
            "/chat/completions", body, _Choice
        )
        if choice.finish_reason in ("abort", "error"):
            raise InfrastructureError(f"the endpoint ended a reply with {choice.finish_reason}")
        message = self._read(choice)
        usage = usage or self._estimated(context, message)
        return Reply(message, "length" if message.problem == CUT_OFF else "stop", usage, seconds)

    def _read(self, choice: _Choice) -> Message:
        content, listed = choice.message.content or "", choice.message.tool_calls or []
        problem = CUT_OFF
        if choice.finish_reason != "length":
            try:
                calls = [
                    ToolCall(c.function.name, json_arguments(c.function.arguments), c.id or "")
                    for c in listed
                ]
                return Message("assistant", "policy", content, self._with_ids(calls))
            except MalformedCall as error:
                problem = f"Nothing ran. {error}"
        # As text, since servers refuse a history that holds a broken call.
        attempts = "".join(f"\n{c.function.name}({c.function.arguments})" for c in listed)
        return Message("assistant", "policy", content + attempts, problem=problem)

    def _with_ids(self, calls: Sequence[ToolCall]) -> tuple[ToolCall, ...]:
        turn = len(self._episode.messages)
        return tuple(
            structs.replace(call, id=call.id or f"call_{turn}_{index}")
            for index, call in enumerate(calls)
        )
