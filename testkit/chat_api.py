"""Scripted replies of a chat API."""

import json
from typing import Any

from autocompact.episode import ToolCall


def chat_response(
    *calls: ToolCall,
    content: str | None = None,
    finish: str | None = None,
    prompt_tokens: int = 500,
    cached: int | None = None,
) -> dict[str, Any]:
    """Return a chat completion in the form of OpenAI's API reference."""
    listed = [
        {
            "id": f"id{index}",
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
        }
        for index, call in enumerate(calls)
    ]
    message = {"role": "assistant", "content": content, "tool_calls": listed or None}
    finish = finish or ("tool_calls" if calls else "stop")
    usage: dict[str, Any] = {"prompt_tokens": prompt_tokens, "completion_tokens": 20}
    if cached is not None:
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
    choice = {"index": 0, "message": message, "finish_reason": finish}
    return {"object": "chat.completion", "choices": [choice], "usage": usage}
