"""Reads SFT examples, which are rows with `messages` and `tools`. Other tools' rows work too."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from autocompact.episode import FORMAT_VERSION, Message, ReviewPoint, ToolCall, ToolSchema
from autocompact.errors import UserError
from autocompact.models.formats.calls import MalformedCall, json_arguments
from autocompact.utils.files import read_rows
from autocompact.utils.hashing import digest

IN_RUN = "data/train.jsonl"  # Where a collection's run folder holds its examples.
_SWE_ID = re.compile(r"[\w.-]+?__[\w.-]+?-\d+")
type Bit = Annotated[int, Meta(ge=0, le=1)]


class Function(Struct):
    """The name and arguments of a tool call, in OpenAI's form."""

    name: str
    arguments: dict[str, Any] | str = {}


class Call(Struct, kw_only=True):
    """A tool call in an example, in OpenAI's form."""

    id: str = ""
    type: str = "function"
    function: Function


class Turn(Struct, forbid_unknown_fields=True):
    """One message of an example.

    An unknown key is refused, because it may be another tool's loss mask, which must not be
    ignored.
    """

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None
    loss: bool = False  # Whether the message is trained on.
    corrected: bool = False  # Whether the judge wrote the message.
    # If this is unset, it is left out of the stored row and its hash.
    reasoning_content: str | UnsetType = UNSET

    def as_message(self) -> Message:
        """Convert the turn to an episode's `Message`."""
        calls = tuple(
            ToolCall(call.function.name, json_arguments(call.function.arguments), call.id)
            for call in self.tool_calls or ()
        )
        reasoning = self.reasoning_content or ""
        return Message(
            self.role, "harness", self.content, calls, self.tool_call_id, reasoning=reasoning
        )


class Example(Struct, kw_only=True):
    """One SFT example: a conversation, its tools, and optionally its token ids and loss masks."""

    format: int = FORMAT_VERSION
    id: str = ""
    task: str = ""
    outcome: str = ""
    kinds: list[ReviewPoint] = []  # The parts of compaction that its trained replies teach.
    messages: list[Turn]
    tools: list[ToolSchema] = []
    input_ids: list[Annotated[int, Meta(ge=0, lt=2**31)]] | None = None
    loss_mask: list[Bit] | None = None
    correction_mask: list[Bit] | None = None
    ids_for: str | None = None  # A hash of the tokenizer, template and messages behind the ids.

    def fingerprint(self, vocabulary: str) -> str:
        """Return the hash that `ids_for` must equal for the stored token ids to be valid."""
        return digest(vocabulary, self.messages, self.tools)


def find_examples(name: str) -> Path:
    """Return the file of examples that `sft.data` names: a file, or a collection's run folder."""
    path = Path(name).expanduser()
    if (path / "manifest.json").is_file() and not (path / IN_RUN).is_file():
        raise UserError(f"sft.data: {path} has no {IN_RUN}: run its collection to the end")
    for found in (path, path / IN_RUN):
        if found.is_file():
            return found
    raise UserError(f"sft.data: {path} is neither a collection's run folder nor a file")


def read_examples(path: Path) -> Iterator[Example]:
    """Yield a file's examples. One without an id is named by its place in the file."""
    seen = set()
    for place, row in read_rows(path, by_hand=False):
        try:
            example = _example(row)
        except (msgspec.DecodeError, MalformedCall, ValueError, RecursionError) as error:
            raise UserError(f"{place}: {error}") from None
        example.id = example.id or place
        if example.id in seen:
            raise UserError(f"{place}: the id {example.id} occurs twice")
        seen.add(example.id)
        yield example


def named_tasks(path: Path) -> set[str]:
    """Return, in lower case, the ids of the tasks that the file's rows say they come from."""
    names = set()
    for row in (_fields(row) for _, row in read_rows(path, by_hand=False) if isinstance(row, dict)):
        names |= {str(row[key]) for key in ("task", "instance_id") if row.get(key)}
        names |= set(_SWE_ID.findall(str(row.get("id", ""))[:200]))
    return {name.lower() for name in names}


def _example(row: Any) -> Example:
    """Convert and check one row, which this package or another tool may have written."""
    fields = _fields(row)
    if isinstance(fields.get("format"), int) and fields["format"] != FORMAT_VERSION:
        raise ValueError(f"it has format {fields['format']}: upgrade autocompact to read it")
    if not isinstance(messages := _decoded(fields.get("messages")), list):
        raise ValueError("a row needs `messages`, a list")
    fields["messages"] = [_turn(_decoded(message)) for message in messages]
    tools = msgspec.convert(_decoded(fields.get("tools", [])), list[Any])
    fields["tools"] = [_without_nulls(_decoded(tool)) for tool in tools]
    fields["id"] = str(fields.get("id", ""))
    foreign = fields.get("format") != FORMAT_VERSION
    if foreign:  # In another tool's row, our other column names may mean something else.
        fields = {key: fields[key] for key in ("id", "task", "messages", "tools") if key in fields}
    example = msgspec.convert(fields, Example, strict=False)
    _check(example)
    for call in (call for turn in example.messages for call in turn.tool_calls or ()):
        given = json_arguments(call.function.arguments)
        call.function.arguments = _without_nulls(given) if foreign else given
    return example


def _turn(message: Any) -> dict[str, Any]:
    """Return a message's fields under our names, whichever common spelling it uses."""
    fields = _fields(message)
    fields["role"] = str(fields.get("role")).lower()
    fields.pop("name", None)
    thoughts = [fields.pop(key, "") for key in ("reasoning_content", "reasoning", "thinking")]
    if reasoning := next(filter(None, thoughts), None):
        fields["reasoning_content"] = reasoning
    if calls := fields.get("tool_calls"):
        fields["tool_calls"] = _decoded(calls)
    if isinstance(parts := fields.get("content"), list):
        fields["content"] = "".join(part.text for part in msgspec.convert(parts, list[_TextPart]))
    # `weight` is the flag of OpenAI's fine-tuning files.
    weight = fields.pop("weight", fields["role"] == "assistant")
    return {"loss": weight} | fields


class _TextPart(Struct):
    text: str


def _check(example: Example) -> None:
    roles = [turn.role for turn in example.messages]
    if "assistant" not in roles or roles[0] in ("assistant", "tool"):
        raise ValueError("`messages` must start with a prompt, and hold an assistant's reply")
    if any(
        turn.role != "assistant" and (turn.loss or turn.tool_calls) for turn in example.messages
    ):
        raise ValueError("only an assistant's message can have `loss` or `tool_calls`")
    columns = example.input_ids, example.loss_mask, example.correction_mask
    if example.input_ids and len({len(column or ()) for column in columns}) > 1:
        raise ValueError("`input_ids`, `loss_mask` and `correction_mask` differ in length")


def _fields(value: Any) -> dict[str, Any]:
    """Return a mapping with its keys in lower case, and without its null values."""
    listed = msgspec.convert(value, dict[str, Any]).items()
    return {key.lower(): item for key, item in listed if item is not None}


def _decoded(value: Any) -> Any:
    """Decode the value if it is JSON text, as the messages and tools of many data sets are."""
    return msgspec.json.decode(value) if isinstance(value, str) else value


def _without_nulls(value: Any) -> Any:
    """Remove null values from nested mappings.

    Arrow gives each object the keys of all the others as nulls, which a template would print.
    """
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(item) for key, item in value.items() if item is not None}
