"""Requests and replies in the form of the Chat Completions API."""

import json
from collections.abc import Sequence

from msgspec.structs import replace

from autocompact.episode import Message
from autocompact.models.completion import (
    NO_TEXT,
    Ask,
    Completion,
    Json,
    objects,
    read_reply,
    read_usage,
    text_of,
)

PATH = "/chat/completions"
_FINISHED = (None, "", "tool_calls", "function_call", "end_turn", "eos", "tool_use")
# Gemini's documented stand-in for the signature of a call that it did not make itself.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def body(ask: Ask, at_openai: bool) -> Json:
    """Return the request's body, with None for each field that is not sent.

    Other providers refuse fields that they do not know, so some fields go to OpenAI alone.
    """
    return {
        "messages": [
            message.native or _spelled(message, ask.provider_wrote) for message in ask.messages
        ],
        "max_completion_tokens": ask.max_tokens,
        "tools": ask.tools or None,
        "tool_choice": ("auto" if ask.may_call else "none") if ask.tools else None,
        "response_format": ask.schema and {"type": "json_schema", "json_schema": ask.schema},
        "temperature": ask.temperature,
        "top_p": ask.top_p,
        "reasoning_effort": ask.reasoning_effort,
        "seed": ask.seed if at_openai and not ask.schema else None,
        "prompt_cache_key": ask.cache_key if at_openai else None,
    }


def _spelled(message: Message, own: Sequence[Json]) -> Json:
    """Return a message that the provider did not write, in the API's form.

    A reply by the judge or a strategy gets the extra fields that the provider's `own` replies have,
    since the provider requires them.
    """
    chat = message.as_chat(json.dumps)
    if message.role != "assistant":
        return chat
    chat["content"] = message.content or (None if message.calls else NO_TEXT)
    if any("reasoning_content" in native for native in own):
        chat["reasoning_content"] = message.reasoning
    calls = [call for native in own for call in native.get("tool_calls") or ()]
    if message.calls and any("google" in (call.get("extra_content") or ()) for call in calls):
        chat["tool_calls"][0]["extra_content"] = _UNSIGNED
    return chat


def read(answer: Json, turn: int) -> Completion:
    """Parse the server's answer, or raise `ValueError` if it holds no reply."""
    choice = next(iter(objects(answer.get("choices"))), {})
    finish = choice.get("finish_reason")
    ending = "stop" if finish in _FINISHED else str(finish).lower()
    ending = "length" if ending in ("model_length", "max_tokens") else ending
    if not isinstance(native := choice.get("message") or {}, dict) or not choice:
        raise ValueError("its answer has no `choices` with a `message`")
    content, listed = native.get("content"), objects(native.get("tool_calls"))
    thoughts = [native.get("reasoning_content") or native.get("reasoning")]
    thoughts += [part.get("thinking") for part in objects(content)]
    functions = [next(iter(objects([call.get("function")])), {}) for call in listed]
    calls = [
        (function.get("name"), function.get("arguments"), call.get("id"))
        for call, function in zip(listed, functions, strict=True)
    ]
    text = text_of(content) or text_of(native.get("refusal"))
    message = read_reply(text, "".join(map(text_of, thoughts)), calls, ending, turn)
    usage = read_usage(answer.get("usage"), "prompt", "completion")
    return Completion(replace(message, native=_returnable(native, message)), ending, usage)


def _returnable(native: Json, message: Message) -> Json:
    """Return the provider's message, changed only where a server would refuse it as history."""
    kept: Json = native | {"role": "assistant"}
    if not message.calls:
        if kept.get("tool_calls") is not None:
            del kept["tool_calls"]
        if message.problem or not text_of(kept.get("content")).strip():
            kept["content"] = message.content.strip() or NO_TEXT
        return kept
    kept["tool_calls"] = []
    for listed, call in zip(objects(native["tool_calls"]), message.calls, strict=True):
        function = listed.get("function") or {}
        if not (isinstance(text := function.get("arguments"), str) and text.strip()[:1] == "{"):
            function = {**function, "name": call.name, "arguments": json.dumps(call.arguments)}
        kept["tool_calls"].append(
            {"type": "function", **listed, "id": call.id, "function": function}
        )
    return kept
