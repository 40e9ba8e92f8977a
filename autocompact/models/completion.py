"""What the two chat APIs share: a neutral form of request, and lenient parsing of answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autocompact.episode import CUT_OFF, Message, ToolCall, ToolSchema, Usage
from autocompact.models.formats.calls import MalformedCall, json_arguments
from autocompact.models.formats.reasoning import CLOSE, OPEN, closes_reasoning, split_reasoning

type Json = dict[str, Any]
NO_TEXT = "(no reply)"  # Several providers refuse an assistant's message that is empty.


@dataclass(frozen=True)
class Ask:
    """A request in a form that suits both APIs. A field that is None is not sent."""

    messages: Sequence[Message]
    max_tokens: int
    tools: Sequence[ToolSchema] = ()
    may_call: bool = True
    schema: Json | None = None  # The JSON schema that the reply must follow.
    temperature: float | None = None
    top_p: float | None = None
    reasoning_effort: str | None = None
    seed: int = 0
    # The provider's replies so far, which show the extra fields that it requires.
    provider_wrote: Sequence[Json] = ()
    cache_key: str | None = None  # Requests with the same key are routed to the same prefix cache.


@dataclass(frozen=True)
class Completion:
    """A chat API's parsed reply, with how it ended and its reported token counts."""

    message: Message
    ending: str  # `stop` for a whole reply, `length` for a cut one, or the server's own word.
    usage: Usage | None
    seconds: float = 0.0


def call_id(turn: int, place: int) -> str:
    """Return an id for a call that has none. Mistral takes only nine letters and digits."""
    return f"c{turn % 10**6:06d}{place % 100:02d}"


def read_reply(
    text: str, reasoning: str, listed: Sequence[tuple[Any, Any, Any]], ending: str, turn: int
) -> Message:
    """Build a message from a reply's parts. `listed` has each call's name, arguments and id.

    If the reply cannot be acted on, its calls are kept as text, because servers refuse a history
    that holds a broken call.
    """
    inline, answer = split_reasoning(text, opened=not reasoning and closes_reasoning(text))
    reasoning, problem = reasoning or inline, CUT_OFF if ending == "length" else None
    if listed and not problem and text.lstrip().startswith(OPEN) and CLOSE not in text:
        problem = f"Nothing ran, as your calls stand inside your reasoning. End it with {CLOSE}."
    calls: list[ToolCall] = []
    try:
        for place, (name, arguments, given) in enumerate(() if problem else listed):
            is_usable = given and isinstance(given, str) and all(c.id != given for c in calls)
            identity = given if is_usable else call_id(turn, place)
            calls.append(ToolCall(str(name), json_arguments(arguments), identity))
    except MalformedCall as error:
        problem = f"Nothing ran. {error}"
    if problem:
        answer += "".join(f"\n{name}({arguments})" for name, arguments, _ in listed)
        return Message("assistant", "policy", answer, problem=problem, reasoning=reasoning)
    return Message("assistant", "policy", answer, tuple(calls), reasoning=reasoning)


def read_usage(counts: Any, read: str, written: str) -> Usage | None:
    """Read the token counts, whose names begin with `read` and `written` in this API."""
    prompt, output = _count(counts, f"{read}_tokens"), _count(counts, f"{written}_tokens")
    if not prompt:
        return None
    cached = _count(counts, f"{read}_tokens_details", "cached_tokens")
    cached = _count(counts, "prompt_cache_hit_tokens") if cached is None else cached
    reasoning = _count(counts, f"{written}_tokens_details", "reasoning_tokens") or 0
    # Gemini and xAI count reasoning in the total, and not among the tokens written.
    outside = max(0, (_count(counts, "total_tokens") or 0) - prompt - (output := output or 0))
    if reasoning > output:
        outside = max(outside, reasoning)
    return Usage(prompt, output + outside, cached and min(cached, prompt), max(reasoning, outside))


def _count(counts: Any, *path: str) -> int | None:
    for key in path:
        counts = counts.get(key) if isinstance(counts, Mapping) else None
    return int(counts) if isinstance(counts, int | float) and counts >= 0 else None


def objects(value: Any) -> list[Json]:
    """Return the objects in what should be a list of them."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def text_of(value: Any) -> str:
    """Return the text in a string, or in a list of parts."""
    return (
        value if isinstance(value, str) else "".join(text_of(p.get("text")) for p in objects(value))
    )
