"""Requests and replies in the form of the Responses API, with nothing stored at the provider."""

import json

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

PATH = "/responses"
_FEWEST_TOKENS = 16  # The API refuses a lower limit.


def body(ask: Ask, at_openai: bool) -> Json:
    """Return the request's body, with None for each field that is not sent."""
    tools = [{"type": "function", **tool["function"], "strict": False} for tool in ask.tools]
    return {
        "input": [item for message in ask.messages for item in _items(message)],
        "max_output_tokens": max(ask.max_tokens, _FEWEST_TOKENS),
        "tools": tools or None,
        "tool_choice": ("auto" if ask.may_call else "none") if tools else None,
        "text": ask.schema and {"format": {"type": "json_schema", **ask.schema}},
        "temperature": ask.temperature,
        "top_p": ask.top_p,
        "reasoning": ask.reasoning_effort and {"effort": ask.reasoning_effort},
        "prompt_cache_key": ask.cache_key,
        "store": False,
        # Without it, reasoning that is not stored cannot be sent back.
        "include": ["reasoning.encrypted_content"] if tools else None,
    }


def _items(message: Message) -> list[Json]:
    """Return a message as the API's input items."""
    if message.native:
        return list(message.native["output"])
    if message.role == "tool":
        return [
            {"type": "function_call_output", "call_id": message.call_id, "output": message.content}
        ]
    text = message.content or ("" if message.calls else NO_TEXT)
    calls = [
        {"type": "function_call", "call_id": call.id, "name": call.name}
        | {"arguments": json.dumps(call.arguments)}
        for call in message.calls
    ]
    return [{"role": message.role, "content": text}, *calls] if text else calls


def read(answer: Json, turn: int) -> Completion:
    """Parse the server's answer, or raise `ValueError` if it holds no reply."""
    if not isinstance(answer.get("output"), list):
        raise ValueError("its answer has no `output`")
    status, output = answer.get("status") or "completed", objects(answer["output"])
    ending = {"completed": "stop", "incomplete": "length"}.get(status, status)
    details = objects([answer.get("incomplete_details")])
    if any(why.get("reason") == "content_filter" for why in details):
        ending = "content_filter"
    said, thoughts, listed = (
        [item for item in output if item.get("type") == kind]
        for kind in ("message", "reasoning", "function_call")
    )
    final = [item for item in said if item.get("phase") != "commentary"] or said
    reasoning = "\n\n".join(
        text_of(item.get("content") or item.get("summary")) for item in thoughts
    )
    calls = [(item.get("name"), item.get("arguments"), item.get("call_id")) for item in listed]
    text = "".join(text_of(item.get("content")) for item in final[-1:])
    message = read_reply(text, reasoning.strip(), calls, ending, turn)
    # The API refuses reasoning that comes back without the item that followed it.
    if not message.problem and (message.content or message.calls):
        for item, call in zip(listed, message.calls, strict=True):
            item |= {"call_id": call.id, "arguments": item.get("arguments") or "{}"}
        message = replace(message, native={"output": output})
    return Completion(message, ending, read_usage(answer.get("usage"), "input", "output"))
