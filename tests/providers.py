"""Mocks of real providers. Each enforces the rules of the pages that its docstring names."""

import json
import re
from itertools import pairwise

from openai.types.chat import ChatCompletion
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from openai.types.responses import Response
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming

THOUGHT = "PRIVATE THOUGHT"


class Refusal(Exception):
    pass


def require(condition, words):
    if not condition:
        raise Refusal(words)


class Provider:
    """Plays a script, in which a reply is text or a tuple of calls, and keeps each request."""

    settings = {}  # The keys of `policy` that docs/models.md gives for it.
    shows_reasoning = False

    def __init__(self, script):
        self.script, self.requests, self.sent, self.refusals = list(script), [], [], []

    def __call__(self, path, body):
        self.requests.append(body)
        try:
            self.check(body)
        except Refusal as refusal:
            self.refusals.append(str(refusal))
            return self.error(str(refusal))
        reply = self.script.pop(0)
        text, calls = (reply, ()) if isinstance(reply, str) else (None, reply)
        return 200, self.answer(text, calls, len(json.dumps(body)) // 4)

    def error(self, words):
        return 400, {"error": {"message": words, "type": "invalid_request_error", "code": None}}

    def check(self, body):
        waiting = []
        for message in body["messages"]:
            if message["role"] == "tool":
                require(message["tool_call_id"] in waiting, "a result answers no call")
                waiting.remove(message["tool_call_id"])
                continue
            require(not waiting, "a call has no result")
            waiting = [call["id"] for call in message.get("tool_calls") or ()]
            require(message.get("tool_calls") != [], "tool_calls is an empty array")
            for call in message.get("tool_calls") or ():
                require(isinstance(call["function"]["arguments"], str), "arguments must be text")

    def replies_in(self, body):
        return [message for message in body["messages"] if message["role"] == "assistant"]

    def message(self, text, calls):
        listed = [
            {"id": f"{len(self.sent):05d}abc{place}", "type": "function"}
            | {"function": {"name": call.name, "arguments": json.dumps(call.arguments)}}
            for place, call in enumerate(calls)
        ]
        return {"role": "assistant", "content": text} | ({"tool_calls": listed} if calls else {})

    def usage(self, read):
        return {"prompt_tokens": read, "completion_tokens": 30, "total_tokens": read + 30}

    def answer(self, text, calls, read):
        self.sent.append(message := self.message(text, calls))
        choice = {
            "index": 0,
            "message": message,
            "finish_reason": "tool_calls" if calls else "stop",
        }
        about = {"id": "c", "object": "chat.completion", "created": 0, "model": "m"}
        return about | {"choices": [choice], "usage": self.usage(read)}


class OpenAiChat(Provider):
    """https://platform.openai.com/docs/api-reference/chat, as the `openai` package types it."""

    def check(self, body):
        super().check(body)
        known = CompletionCreateParamsNonStreaming.__annotations__.keys()
        require(body.keys() <= known - {"max_tokens", "temperature"}, "Unsupported parameter")

    def message(self, text, calls):
        return super().message(text, calls) | {"refusal": None, "annotations": []}

    def answer(self, text, calls, read):
        ChatCompletion.model_validate(answer := super().answer(text, calls, read))
        return answer


class OpenAiResponses(Provider):
    """https://platform.openai.com/docs/guides/reasoning, on reasoning items with `store: false`."""

    settings, shows_reasoning = {"api": "responses"}, True

    def check(self, body):
        known = ResponseCreateParamsNonStreaming.__annotations__.keys()
        require(body.keys() <= known - {"temperature"}, "Unsupported parameter")
        require(body["max_output_tokens"] >= 16, "max_output_tokens is below its minimum")
        require(all("name" in tool for tool in body.get("tools", ())), "a tool has no name")
        items = body["input"]
        calls, results = (
            [item["call_id"] for item in items if item.get("type") == kind]
            for kind in ("function_call", "function_call_output")
        )
        require(calls == results, "No tool output found for function call")
        for before, item in pairwise([*items, {}]):
            if before.get("type") == "reasoning":
                require(before.get("encrypted_content"), "Items are not persisted")
                require(item.get("id", "")[3:] == before["id"][3:], "reasoning lacks its next item")
            if item.get("id", "").startswith("fc_"):
                require(before.get("id", "")[3:] == item["id"][3:], "a call lacks its reasoning")

    def replies_in(self, body):
        return [item for item in body["input"] if "id" in item]

    def answer(self, text, calls, read):
        number, summary = len(self.sent), [{"type": "summary_text", "text": THOUGHT}]
        output = [{"type": "reasoning", "id": f"rs_{number}", "summary": summary}]
        if "reasoning.encrypted_content" in self.requests[-1].get("include", ()):
            output[0]["encrypted_content"] = f"sanitized {number}"
        if text:
            content = [{"type": "output_text", "text": text, "annotations": []}]
            output += [{"type": "message", "id": f"ms_{number}", "role": "assistant"}]
            output[-1] |= {"status": "completed", "content": content}
        for place, call in enumerate(calls):
            output += [{"type": "function_call", "id": f"fc_{number}", "name": call.name}]
            output[-1] |= {
                "call_id": f"call_{number}_{place}",
                "arguments": json.dumps(call.arguments),
            }
        self.sent += output
        usage = {"input_tokens": read, "output_tokens": 90, "total_tokens": read + 90}
        usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
        answer = {"id": "r", "object": "response", "created_at": 0, "model": "m", "output": output}
        answer |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        answer |= {"usage": usage | {"output_tokens_details": {"reasoning_tokens": 60}}}
        Response.model_validate(answer := answer | {"status": "completed"})
        return answer


class DeepSeek(Provider):
    """https://api-docs.deepseek.com/guides/thinking_mode and /api/create-chat-completion.

    The real server ignores `max_completion_tokens`. This one refuses a request with no limit.
    """

    settings, shows_reasoning = {"request": {"max_tokens": "$max_completion_tokens"}}, True

    def check(self, body):
        super().check(body)
        require("max_tokens" in body, "the reply would have no limit")
        for reply in self.replies_in(body):
            require("reasoning_content" in reply, "The reasoning_content must be passed back")
            require(
                reply["content"] or reply.get("tool_calls"), "content or tool_calls must be set"
            )

    def message(self, text, calls):
        return super().message(text or "", calls) | {"reasoning_content": THOUGHT}

    def usage(self, read):
        return super().usage(read) | {
            "prompt_cache_hit_tokens": 0,
            "prompt_cache_miss_tokens": read,
        }


class Gemini(Provider):
    """https://ai.google.dev/gemini-api/docs/openai and /thought-signatures.

    That `seed` is refused, and that an error is a list, is from its users' reports.
    """

    def error(self, words):
        return 400, [{"error": {"code": 400, "message": words, "status": "INVALID_ARGUMENT"}}]

    def check(self, body):
        super().check(body)
        require("seed" not in body, 'Invalid JSON payload received. Unknown name "seed"')
        for calls in filter(None, (reply.get("tool_calls") for reply in self.replies_in(body))):
            signature = calls[0].get("extra_content", {}).get("google", {}).get("thought_signature")
            valid = signature in (f"signed {calls[0]['id']}", "skip_thought_signature_validator")
            require(valid, "Function call is missing a thought_signature in functionCall parts.")

    def message(self, text, calls):
        message = super().message(text, calls)
        for call in message.get("tool_calls", [])[:1]:
            call["extra_content"] = {"google": {"thought_signature": f"signed {call['id']}"}}
        return {key: value for key, value in message.items() if value is not None}

    def usage(self, read):
        return super().usage(read) | {"total_tokens": read + 30 + 200}  # With the reasoning.


class Mistral(Provider):
    """https://docs.mistral.ai/api, and the request validator of the `mistral-common` package."""

    settings, shows_reasoning = {"request": {"max_tokens": "$max_completion_tokens"}}, True
    FIELDS = {"model", "messages", "max_tokens", "random_seed", "tools", "tool_choice", "top_p"}
    FIELDS |= {"temperature", "response_format", "parallel_tool_calls"}

    def error(self, words):
        if words.isidentifier():
            detail = {"type": "extra_forbidden", "loc": ["body", words], "input": 1}
            return 422, {"detail": [detail | {"msg": "Extra inputs are not permitted"}]}
        return 400, {"object": "error", "message": words, "type": "invalid_request_message_order"}

    def check(self, body):
        super().check(body)
        require(body.keys() <= self.FIELDS, min(body.keys() - self.FIELDS, default=""))
        roles = [message["role"] for message in body["messages"]]
        require(("tool", "user") not in pairwise(roles), "Unexpected role 'user' after role 'tool'")
        for reply in self.replies_in(body):
            require(reply["content"] or reply.get("tool_calls"), "Assistant message is empty")
            for call in reply.get("tool_calls") or ():
                require(re.fullmatch("[a-zA-Z0-9]{9}", call["id"]), "Tool call id must be a-z, 0-9")

    def message(self, text, calls):
        parts = [{"type": "thinking", "thinking": [{"type": "text", "text": THOUGHT}]}]
        parts += [{"type": "text", "text": text}] if text else []
        return {"tool_calls": None} | super().message(parts, calls) | {"prefix": False}


class OpenRouter(Provider):
    """https://openrouter.ai/docs/api/reference/errors-and-debugging, and its reasoning guide."""

    shows_reasoning = True

    def error(self, words):
        metadata = {"raw": json.dumps({"message": words}), "provider_name": "Upstream"}
        return 400, {
            "error": {"code": 400, "message": "Provider returned error", "metadata": metadata}
        }

    def check(self, body):
        super().check(body)
        issued = [message["reasoning_details"] for message in self.sent]
        for reply in self.replies_in(body):
            require(reply.get("reasoning_details", issued[0]) in issued, "reasoning was changed")

    def message(self, text, calls):
        details = [
            {"type": "reasoning.encrypted", "data": f"sanitized {len(self.sent)}", "index": 0}
        ]
        return super().message(text, calls) | {"reasoning": THOUGHT, "reasoning_details": details}


class Anthropic(Provider):
    """https://platform.claude.com/docs/en/api/openai-sdk, and the Messages API behind it."""

    def check(self, body):
        super().check(body)
        require(body.get("n", 1) == 1, "n must be 1")
        for message in body["messages"]:
            if not message.get("tool_calls"):
                require(message["content"].strip(), "text content blocks must be non-empty")
            for call in message.get("tool_calls") or ():
                require(re.fullmatch(r"[\w-]+", call["id"]), "tool_use.id does not match")


PROVIDERS = [OpenAiChat, OpenAiResponses, DeepSeek, Gemini, Mistral, OpenRouter, Anthropic]
