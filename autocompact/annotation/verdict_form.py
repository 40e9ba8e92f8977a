"""How a question is put to a model, and how its reply becomes a verdict."""

import re
from typing import Any, Literal, get_args

import msgspec

from autocompact.agent.review import Question, Verdict
from autocompact.annotation.protocol import COMPACT, SUMMARY_PARTS, summary_text
from autocompact.config import ContextConfig
from autocompact.episode import Message, ReviewPoint, ToolCall, ToolSchema

Decision = Literal["keep", "compact", "revise_summary", "correct_action", "off_track"]

# This finds text that a server's tokenizer might take for a control token, such as <|im_end|>.
_TAG_START = re.compile(r"<(?=[^\s<>]{1,40}>)")
_FENCE = re.compile(r"\A```(?:json)?|```\Z")


class _Ruling(msgspec.Struct, forbid_unknown_fields=True):
    reason: str
    decision: Decision
    summary: dict[str, str] | None = None
    thought: str | None = None
    calls: list[ToolCall] | None = None


def request_messages(protocol: str, limits: ContextConfig, question: Question) -> list[Message]:
    """Return the messages that put a question to the judge.

    A kept proposal is written the same way in every later request, so that the requests grow by
    appending, and the provider's prefix cache serves them.
    """
    setting = {
        "tools": [tool["function"] for tool in question.tools],
        "window_tokens": limits.window,
        "summary_tokens": limits.summary_limit,
        "turns_carried": limits.keep_turns,
    }
    messages = [*question.context, question.proposal]
    points = [*question.earlier_points, question.point]
    return [
        Message("system", "harness", f"{protocol}\n{_as_json(setting)}"),
        *map(_entry, messages, points, question.sizes, strict=True),
    ]


def _entry(message: Message, point: ReviewPoint | None, size: int | None) -> Message:
    entry = {
        "role": message.role,
        "point": point,
        "context_tokens": size,
        "reasoning": message.reasoning,
        "text": message.content,
        "calls": [{"name": call.name, "arguments": call.arguments} for call in message.calls],
        "problem": message.problem,
    }
    return Message("user", "harness", _as_json({key: v for key, v in entry.items() if v}))


def _as_json(value: object) -> str:
    return _TAG_START.sub(r"\\u003c", msgspec.json.encode(value).decode())


def verdict_schema(tools: list[ToolSchema]) -> dict[str, Any]:
    """Return the JSON schema of a verdict.

    It is the same at every review point, since a provider caches it as part of the prefix.
    """
    text, null = {"type": "string"}, {"type": "null"}
    calls = [
        _exactly(
            name={"type": "string", "enum": [function["name"]]},
            arguments=_exactly(**function["parameters"]["properties"]),
        )
        for function in (tool["function"] for tool in tools)
        if function["name"] != "compact"
    ]
    schema = _exactly(
        reason=text,
        decision={"type": "string", "enum": list(get_args(Decision))},
        summary={"anyOf": [_exactly(**dict.fromkeys(SUMMARY_PARTS, text)), null]},
        thought={"anyOf": [text, null]},
        calls={"anyOf": [{"type": "array", "items": {"anyOf": calls}}, null]},
    )
    return {"name": "verdict", "strict": True, "schema": schema}


def _exactly(**properties: object) -> dict[str, Any]:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def read_verdict(text: str, point: ReviewPoint) -> Verdict:
    """Parse the judge's reply. Raise ValueError unless it holds one clear decision."""
    try:
        # Anthropic's endpoint ignores the schema, and its models like to fence their JSON.
        ruling = msgspec.json.decode(_FENCE.sub("", text.strip()), type=_Ruling)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise ValueError(f"it is not a verdict in JSON: {error}") from None
    decision, revises = ruling.decision, ruling.decision == "revise_summary"
    if revises != bool(ruling.summary):
        raise ValueError("`summary` goes with revise_summary, and with no other decision")
    if (decision == "correct_action") != bool(ruling.calls):
        raise ValueError("`calls` goes with correct_action, and with no other decision")
    if decision != "keep" and revises != (point == "summary"):
        raise ValueError(f"{decision} is not allowed at a {point}")
    if ruling.summary:
        return Verdict(ruling.reason, summary_text(ruling.summary))
    if ruling.calls:
        calls = tuple(ToolCall(call.name, call.arguments) for call in ruling.calls)
        return Verdict(ruling.reason, (ruling.thought or "").strip(), calls)
    if decision == "compact":
        return Verdict(ruling.reason, (ruling.thought or "").strip(), COMPACT)
    return Verdict(ruling.reason, off_track=decision == "off_track")
