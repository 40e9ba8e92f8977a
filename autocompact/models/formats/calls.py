"""Parses the tool calls in a reply's text, in Qwen's XML format and in Hermes JSON.

These two parsers are ours because those of `renderers` and vLLM end a value at the first closing
tag inside it, and would run the shortened command.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from autocompact.episode import ToolCall, ToolSchema

type TextParser = Callable[[str, Sequence[ToolSchema]], tuple[str, list[ToolCall]]]

JSON_TYPES: dict[str, Any] = {
    "string": str,
    "integer": int,
    "number": float,
    "boolean": bool,
    "array": list,
    "object": dict,
}


class MalformedCall(Exception):
    """A tool call cannot be parsed. The message tells the model what to do differently."""


_FUNCTION = re.compile(r"(?:<tool_call>\s*|^[ \t]*)<function=([^<>\n]*)>", re.MULTILINE)
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]*)>")
_FUNCTION_END = re.compile(r"\s*</function>(?:\s*</tool_call>)?")
# A value may mention the closing tag: the tag counts only where the call's structure goes on.
_VALUE_END = re.compile(r"</parameter>(?=\s*(?:<parameter=[^<>\n]*>|</function>))")
_TAG_IN_VALUE = re.compile(r"^<parameter=[^<>\n]*>$", re.MULTILINE)
_STRAY_TAG = re.compile(r"</parameter>|</function>|</tool_call>|<tool_call>\s*(?:[<{]|\Z)")
_XML_FORM = (
    "Write each call as <tool_call>, <function=NAME>, then <parameter=NAME>, the value and "
    "</parameter> for each argument, then </function> and </tool_call>, each on its own line."
)
_HERMES_FORM = 'Write each call as <tool_call>{"name": ..., "arguments": {...}}</tool_call>.'


def parse_xml(text: str, tools: Sequence[ToolSchema]) -> tuple[str, list[ToolCall]]:
    """Return the prose and the tool calls of a reply in Qwen's XML format.

    An ambiguous reply raises `MalformedCall`, so that no part of it runs.
    """
    fields = {t["function"]["name"]: t["function"]["parameters"]["properties"] for t in tools}
    prose, calls, position = [], [], 0
    while function := _FUNCTION.search(text, position):
        prose.append(text[position : function.start()])
        name = function[1].strip()
        arguments, position = _xml_arguments(text, function.end(), fields.get(name, {}))
        calls.append(ToolCall(name, arguments))
    prose.append(text[position:])
    # A closing tag left over after a call means that a value may have ended too early.
    if any(map(_STRAY_TAG.search, prose[1:] if calls else prose)):
        raise MalformedCall(f"A tool-call tag stands outside any complete call. {_XML_FORM}")
    return "".join(prose).strip(), calls


def _xml_arguments(text: str, position: int, fields: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """Parse one call's arguments from `position`, and return them and where the call ends."""
    arguments: dict[str, Any] = {}
    while parameter := _PARAMETER.match(text, position):
        key, end = parameter[1].strip(), _VALUE_END.search(text, parameter.end())
        if end is None or _TAG_IN_VALUE.search(text, parameter.end(), end.start()):
            raise MalformedCall(f"It is unclear where the value of `{key}` ends. {_XML_FORM}")
        if key in arguments:
            raise MalformedCall(f"`{key}` is given twice in one call. Give it once.")
        value = text[parameter.end() : end.start()].removeprefix("\n").removesuffix("\n")
        arguments[key] = _typed(key, value, fields.get(key, {}).get("type", "string"))
        position = end.end()
    closing = _FUNCTION_END.match(text, position)
    if closing is None:
        raise MalformedCall(f"A call is not closed by </function>. {_XML_FORM}")
    return arguments, closing.end()


def _typed(key: str, value: str, kind: str) -> Any:
    """Convert an argument's text to the JSON type that its schema names."""
    if kind == "string":
        return value
    try:
        # The template writes booleans as Python does.
        spelled = value.lower() if kind == "boolean" else value
        return msgspec.json.decode(spelled, type=JSON_TYPES[kind])
    except msgspec.DecodeError, RecursionError:
        raise MalformedCall(f"`{key}` must be of type {kind}, not {value[:80]!r}.") from None


class _HermesCall(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    arguments: dict[str, Any] | str = {}


_HERMES_START = re.compile(r"<tool_call>\s*(?=[{\[<])")
# Strings are stepped over, since they may hold the closing tag.
_HERMES_BODY = re.compile(r'((?:"(?:[^"\\]|\\.)*+"|[^"<])*+)(?:</tool_call>|\Z)', re.DOTALL)


def parse_hermes(text: str, tools: Sequence[ToolSchema]) -> tuple[str, list[ToolCall]]:
    """Return the prose and the tool calls of a reply in Hermes JSON, or raise `MalformedCall`."""
    prose, calls, position = [], [], 0
    while start := _HERMES_START.search(text, position):
        prose.append(text[position : start.start()])
        body = _HERMES_BODY.match(text, start.end())
        if body is None:
            raise MalformedCall(f"A call is not valid JSON. {_HERMES_FORM}")
        try:
            call = msgspec.json.decode(body[1], type=_HermesCall)
        except (msgspec.DecodeError, RecursionError) as error:
            raise MalformedCall(f"A call cannot be read: {error}. {_HERMES_FORM}") from None
        calls.append(ToolCall(call.name, json_arguments(call.arguments)))
        position = body.end()
    return ("".join(prose) + text[position:]).strip(), calls


def json_arguments(arguments: Any) -> dict[str, Any]:
    """Read a call's arguments: an object, the JSON text of one, or nothing."""
    try:
        if isinstance(arguments, str):
            arguments = msgspec.json.decode(arguments.strip() or "{}")
        return msgspec.convert({} if arguments is None else arguments, dict[str, Any])
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise MalformedCall(f"A call's arguments must be a JSON object: {error}.") from None


# This matches the start of a call in each model family's format. A start that follows a quote or a
# backquote is only a mention, and does not match.
_WRITTEN_CALL = re.compile(
    r"""(?<![`'"])(?:<tool_call>\s*(?:\{|<function=|[\w.-]+\s*<(?:arg_key|/tool_call)>)"""
    r"|^[ \t]*<function=|\[TOOL_CALLS\]|<\uff5c(?:DSML|tool.calls.begin)|<minimax:tool_call>"
    r"|<\|tool_calls_section_begin\|>|<\|python_tag\|>|\bto=functions\.\w"
    r"""|^\{"name": *"[\w.-]+", *"(?:parameters|arguments)":)""",
    re.MULTILINE,
)


def split_at_call(text: str) -> tuple[str, str]:
    """Return the text before the first call that is written out in it, and the rest."""
    start = call.start() if (call := _WRITTEN_CALL.search(text)) else len(text)
    return text[:start], text[start:]
