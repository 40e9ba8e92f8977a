"""The parsers for the tool calls of each model family.

All but the two in calls.py come from the `renderers` library. A model's family is recognized by
what its template writes, because the name of a fine-tuned model's folder does not tell it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

from autocompact.episode import ToolCall, ToolSchema
from autocompact.models.formats.calls import MalformedCall, TextParser, parse_hermes, parse_xml

_DSML = "\uff5cDSML\uff5c"
_HARMONY_TOKENS = ("return", "call", "start", "end", "channel", "message")


@dataclass(frozen=True)
class Parsed:
    """A parsed answer. An answer is a reply without its `<think>` block."""

    text: str  # The whole answer, which is used if its calls are not wanted or cannot be run.
    prose: str = ""  # The answer without its calls.
    calls: tuple[ToolCall, ...] = ()
    fault: str | None = None  # Why the calls cannot be read, in words for the model.
    # The reasoning, in a family that has a channel for it in place of `<think>`.
    reasoning: str = ""


type Parser = Callable[[list[int], Sequence[ToolSchema]], Parsed]


def has_library() -> bool:
    """Return whether the optional `renderers` library is installed."""
    return bool(find_spec("renderers"))


def parsers(
    tokenizer: Any, controls: Mapping[str, int], stop_ids: Sequence[int]
) -> Iterator[tuple[str, Parser]]:
    """Yield each family whose control tokens the vocabulary has, with its parser."""
    decode = partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=False)

    def text_of(ids: list[int]) -> str:
        return str(decode(ids[:-1] if ids and ids[-1] in stop_ids else ids))

    for family, parse in (("qwen-xml", parse_xml), ("hermes", parse_hermes)):
        yield family, partial(_from_text, parse, text_of)
    if not has_library():
        return

    from renderers import parsing, tagged

    def with_ids(parse: Any, **tokens: str) -> Any:
        return partial(parse, tokenizer, **{key: controls[text] for key, text in tokens.items()})

    stops = set(stop_ids)
    with suppress(KeyError):
        glm = with_ids(
            partial(parsing.parse_glm, stop_ids=stops, thinking_enabled=False),
            think_id="<think>",
            think_end_id="</think>",
            tool_call_id="<tool_call>",
            tool_call_end_id="</tool_call>",
        )
        yield "glm", lambda ids, tools: _checked(glm(ids, tools=list(tools)), text_of(ids))
    with suppress(KeyError):
        tags = {"invoke_tag": f"{_DSML} invoke", "parameter_tag": f"{_DSML} parameter"}
        settings = {"thinking_enabled": False, "grammar": tagged.DEEPSEEK_V41_GRAMMAR, **tags}
        dsml = with_ids(
            partial(parsing.parse_deepseek_v4, stop_ids=stops, **settings),
            think_start_id="<think>",
            think_end_id="</think>",
        )
        yield "deepseek", lambda ids, tools: _checked(dsml(ids, tools=list(tools)), text_of(ids))
    with suppress(KeyError):
        kimi = with_ids(
            partial(parsing.parse_kimi_k2, stop_ids=stops),
            tool_calls_section_begin_id="<|tool_calls_section_begin|>",
            tool_calls_section_end_id="<|tool_calls_section_end|>",
            tool_call_begin_id="<|tool_call_begin|>",
            tool_call_argument_begin_id="<|tool_call_argument_begin|>",
            tool_call_end_id="<|tool_call_end|>",
        )
        yield "kimi", lambda ids, tools: _checked(kimi(ids), text_of(ids))
    with suppress(KeyError):
        harmony = with_ids(
            partial(parsing.parse_gpt_oss, constrain_id=controls.get("<|constrain|>", -1)),
            **{f"{name}_id": f"<|{name}|>" for name in _HARMONY_TOKENS},
        )
        header = tokenizer.encode("<|start|>assistant", add_special_tokens=False)
        yield "gpt-oss", lambda ids, tools: _checked(harmony(header + ids))
    if "<|eot_id|>" in controls:
        llama = partial(parsing.parse_llama_3, tokenizer, stop_ids=stops)
        yield "llama", lambda ids, tools: _checked(llama(ids), text_of(ids))


def _from_text(
    parse: TextParser,
    text_of: Callable[[list[int]], str],
    ids: list[int],
    tools: Sequence[ToolSchema],
) -> Parsed:
    """Decode the ids, and parse the text with one of the parsers in calls.py."""
    try:
        prose, calls = parse(text := text_of(ids), tools)
    except MalformedCall as error:
        return Parsed(text, fault=str(error))
    return Parsed(text, prose, tuple(calls))


def _checked(response: Any, text: str | None = None) -> Parsed:
    """Convert a result of `renderers`. If one call cannot be read, none of them is run."""
    text, reasoning = response.content if text is None else text, response.reasoning_content or ""
    for call in response.tool_calls:
        if call.status not in ("ok", "unknown_tool"):  # Unknown tools are refused later.
            fault = f"A call cannot be read ({call.status.replace('_', ' ')}). Write it again."
            return Parsed(text, fault=fault, reasoning=reasoning)
    calls = tuple(
        ToolCall(call.name, call.arguments, call.id or "") for call in response.tool_calls
    )
    return Parsed(text, response.content.strip(), calls, reasoning=reasoning)
