"""One request for a verdict, in each of OpenAI's two APIs."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from autocompact.collect.verdict_form import ChatMessage
from autocompact.config import JudgeConfig
from autocompact.episode import Usage
from autocompact.policies.endpoint import CacheCounts, Endpoint


@dataclass(frozen=True)
class Request:
    messages: list[ChatMessage]
    schema: dict[str, Any]
    max_tokens: int
    cache_key: str  # Sends an episode's requests to one of the provider's caches.


@dataclass(frozen=True)
class Answer:
    text: str
    ending: str  # `stop` for a whole reply, `length` for a cut one, or the server's own word.
    usage: Usage | None


class _Text(Struct):
    content: str | None = None


class _Choice(Struct):
    message: _Text
    finish_reason: str | None = None


async def ask_chat(endpoint: Endpoint, config: JudgeConfig, request: Request) -> Answer:
    body = _set_only(
        messages=request.messages,
        response_format={"type": "json_schema", "json_schema": request.schema},
        max_completion_tokens=request.max_tokens,
        temperature=config.temperature,
        reasoning_effort=config.reasoning_effort,
        # Some compatible servers refuse a field that they do not know.
        prompt_cache_key=request.cache_key if endpoint.host == "api.openai.com" else None,
    )
    choice, usage, _ = await endpoint.complete("/chat/completions", body, _Choice)
    return Answer(choice.message.content or "", str(choice.finish_reason), usage)


class _Part(Struct):
    type: str
    text: str = ""


class _Item(Struct):
    type: str
    content: list[_Part] | None = None


class _Counts(Struct):
    input_tokens: int
    output_tokens: int
    input_tokens_details: CacheCounts | None = None


class _Incomplete(Struct):
    reason: str | None = None


class _Response(Struct):
    status: str
    output: list[_Item]
    incomplete_details: _Incomplete | None = None
    usage: _Counts | None = None


async def ask_responses(endpoint: Endpoint, config: JudgeConfig, request: Request) -> Answer:
    body = _set_only(
        input=request.messages,
        text={"format": {"type": "json_schema", **request.schema}},
        max_output_tokens=request.max_tokens,
        temperature=config.temperature,
        reasoning=config.reasoning_effort and {"effort": config.reasoning_effort},
        prompt_cache_key=request.cache_key,
        store=False,
    )
    response, _ = await endpoint.post("/responses", body, _Response)
    replies = [item.content or [] for item in response.output if item.type == "message"]
    text = "".join(p.text for parts in replies[-1:] for p in parts if p.type == "output_text")
    ending = {"completed": "stop", "incomplete": "length"}.get(response.status, response.status)
    if (cause := (response.incomplete_details or _Incomplete()).reason) == "content_filter":
        ending = cause
    usage = None
    if counts := response.usage:
        cached = (counts.input_tokens_details or CacheCounts()).cached_tokens
        usage = Usage(counts.input_tokens, counts.output_tokens, cached)
    return Answer(text, ending, usage)


def _set_only(**fields: object) -> dict[str, object]:
    """Reasoning models refuse a temperature, even a null one."""
    return {key: value for key, value in fields.items() if value is not None}
