"""A scripted judge in both of OpenAI's APIs, held to the types of the `openai` package."""

import json
import time

import jsonschema
from openai.types.chat import ChatCompletion
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from openai.types.responses import Response
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming

from autocompact.annotation.protocol import SUMMARY_PARTS

APIS = ["responses", "chat"]
REASON = "SECRET REASON"


def ruling(decision="keep", **fields):
    blank = {"summary": None, "thought": None, "calls": None}
    return {"reason": REASON, "decision": decision, **blank, **fields}


def revised(**parts):
    return ruling("revise_summary", summary=dict.fromkeys(SUMMARY_PARTS, "None.") | parts)


def corrected(call):
    return ruling("correct_action", calls=[{"name": call.name, "arguments": call.arguments}])


def refusal(status, code=None, **headers):
    return status, {"error": {"message": "No.", "type": "error", "code": code}}, headers


class Cut(str):
    """The text of a reply that reached its token limit."""


def messages_of(body):
    return body.get("input") or body["messages"]


def entries_of(body):
    """The agent's context and, last, its proposal."""
    texts = [m["content"] for m in messages_of(body)[1:] if m["role"] == "user"]
    return [json.loads(text) for text in texts if text.startswith("{")]


class JudgeServer:
    """`decide` is a list, or a function of the entries. It gives a ruling, text, or a refusal."""

    def __init__(self, serve, decide):
        self.requests, self.times, self.usage = [], [], (1000, 800, 100)
        self.decide = decide
        self.url = serve(self.answer)

    def settings(self, api="responses"):
        return [f"judge={{model: wise, api: {api}, url: '{self.url}'}}"]

    def answer(self, path, body):
        self.requests.append(body)
        self.times.append(time.monotonic())
        chat = {"/v1/chat/completions": True, "/v1/responses": False}[path]
        known = CompletionCreateParamsNonStreaming if chat else ResponseCreateParamsNonStreaming
        if body.keys() - known.__annotations__.keys() or body.keys() & {
            "max_tokens",
            "temperature",
        }:
            return refusal(400, "unsupported_parameter")
        reply = self.decide(entries_of(body)) if callable(self.decide) else self.decide.pop(0)
        if isinstance(reply, tuple):
            return reply
        if isinstance(reply, dict):
            form = body["response_format"]["json_schema"] if chat else body["text"]["format"]
            jsonschema.validate(reply, form["schema"])
            reply = json.dumps(reply)
        response = (_completion if chat else _response)(reply, *self.usage)
        (ChatCompletion if chat else Response).model_validate(response)
        return 200, response


def _completion(text, read, cached, written):
    message = {"role": "assistant", "content": text}
    finish = "length" if isinstance(text, Cut) else "stop"
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return {
        **{"id": "c", "object": "chat.completion", "created": 0, "model": "wise"},
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}},
    }


def _response(text, read, cached, written):
    status = "incomplete" if isinstance(text, Cut) else "completed"
    content = [{"type": "output_text", "text": text, "annotations": []}]
    message = {"type": "message", "id": "m", "role": "assistant", "status": status}
    thinking = [{"type": "reasoning", "id": "r", "summary": []}]
    usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    usage["input_tokens_details"] = {"cached_tokens": cached, "cache_write_tokens": 0}
    return {
        **{"id": "r", "object": "response", "created_at": 0, "model": "wise", "status": status},
        **{"parallel_tool_calls": True, "tool_choice": "auto", "tools": []},
        "incomplete_details": {"reason": "max_output_tokens"} if isinstance(text, Cut) else None,
        "output": thinking + [message | {"content": content}] * bool(text),
        "usage": usage | {"output_tokens_details": {"reasoning_tokens": written}},
    }
