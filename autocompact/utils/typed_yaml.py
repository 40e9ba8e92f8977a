"""Reads YAML so that each value is converted by the type of its key.

YAML itself guesses a type from the spelling, so that `007` is 7, `12:30` is 750 and `3.10` is 3.1.
"""

import re
from collections.abc import Iterable
from typing import Any

import yaml
from msgspec import inspect

MOST_DEPTH = 64
_MOST_REPEATS = 1_000_000  # The most values and characters that aliases may add to a document.
_NULLS = ("~", "null", "Null", "NULL")
_BOOLEANS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(
    ("false", "no", "off"), False
)
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_ISSUE_NUMBER = re.compile(r" #\d")  # As in "See #12", which YAML would cut short.
_LISTS = inspect.ListType | inspect.VarTupleType


class Plain(str):
    """A scalar that was written without quotes."""


def parse(text: str) -> Any:
    """Parse a YAML document, and leave each scalar as text.

    Raise `ValueError`, with the place of the fault, if the document is invalid.
    """
    documents: list[Any] = []
    opened: list[tuple[Any, list[Any], int]] = []  # Each collection's start, items and `size`.
    anchors: dict[str, tuple[Any, int]] = {}
    size = 0
    events: Iterable[Any] = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    try:
        for event in events:
            line, start, before = f"line {event.start_mark.line + 1}", event, size
            end = event.end_mark.index
            if isinstance(event, yaml.CollectionStartEvent):
                opened.append((event, [], size))
                if len(opened) > MOST_DEPTH:
                    raise ValueError(f"{line}: it is nested more than {MOST_DEPTH} deep")
                continue
            if isinstance(event, yaml.CollectionEndEvent):
                start, items, before = opened.pop()
                value: Any = items if isinstance(event, yaml.SequenceEndEvent) else _mapping(items)
                size += 1
            elif isinstance(event, yaml.ScalarEvent):
                value = (
                    event.value if event.style or "str" in (event.tag or "") else Plain(event.value)
                )
                size += 1 + len(value)
                if isinstance(value, Plain) and _ISSUE_NUMBER.match(text, end):
                    raise ValueError(f"{line}: `#` begins a comment here: put the value in quotes")
            elif isinstance(event, yaml.AliasEvent):
                if event.anchor not in anchors:
                    raise ValueError(f"{line}: *{event.anchor} names no earlier value")
                value, more = anchors[event.anchor]
                size += more
                if size > _MOST_REPEATS + 20 * len(text):
                    raise ValueError(f"{line}: its aliases repeat too much")
            else:
                continue
            if start.anchor:
                anchors[start.anchor] = value, size - before
            if opened:
                opened[-1][1].append((line, value) if _is_key(*opened[-1][:2]) else value)
            else:
                documents.append(value)
    except yaml.YAMLError as error:
        raise ValueError(f"it is not valid YAML: {error}") from error
    documents = [each for each in documents if each != ""]
    if len(documents) > 1:
        raise ValueError("it holds several documents: remove each `---` but a first one")
    return documents[0] if documents else Plain("")


def typed(value: Any, kind: inspect.Type, place: str = "", guess: bool = True) -> Any:
    """Convert a parsed value to the type `kind`.

    A value that does not fit stays text, so that msgspec later refuses it and names its key. If a
    key may hold any type, the spelling decides, or without `guess` the value stays text.
    """
    kind, may_be_null = without_null(kind)
    is_free = isinstance(kind, inspect.AnyType)
    if isinstance(value, dict):
        return {
            key: typed(item, kind_within(kind, key), f"{place}.{key}".lstrip("."), guess)
            for key, item in value.items()
        }
    if isinstance(value, list):
        inner = kind.item_type if isinstance(kind, _LISTS) else inspect.AnyType()
        return [typed(item, inner, place, guess) for item in value]
    text = str(value)
    if "${" in text or text == "???":  # OmegaConf fills these in.
        return text
    if isinstance(value, Plain) and text in _NULLS and (may_be_null or not is_text(kind)):
        return None
    if isinstance(value, Plain) and not text:
        return _blank(kind, may_be_null, place)
    if isinstance(kind, _LISTS):
        return [typed(value, kind.item_type, place, guess)]
    if is_free and not (guess and isinstance(value, Plain)):
        return text
    if isinstance(kind, inspect.BoolType) or (is_free and text.lower() in _BOOLEANS):
        return _BOOLEANS.get(text.lower(), text)
    is_number = isinstance(kind, inspect.IntType | inspect.FloatType)
    if _NUMBER.fullmatch(text) and (is_number or (is_free and not re.match(r"0\d", text))):
        return float(text) if re.search(r"[.eE]", text) else int(text)
    return text


def kind_within(kind: inspect.Type, key: str) -> inspect.Type:
    """Return the type of a mapping's key."""
    kind = without_null(kind)[0]
    if isinstance(kind, inspect.StructType):
        return next((each.type for each in kind.fields if each.name == key), inspect.AnyType())
    return kind.value_type if isinstance(kind, inspect.DictType) else inspect.AnyType()


def is_text(kind: inspect.Type) -> bool:
    """Return whether the type, apart from None, is a string or a literal."""
    return isinstance(without_null(kind)[0], inspect.StrType | inspect.LiteralType)


def without_null(kind: inspect.Type) -> tuple[inspect.Type, bool]:
    """Return the type apart from None, and whether it takes None."""
    if isinstance(kind, inspect.UnionType):
        others = [each for each in kind.types if not isinstance(each, inspect.NoneType)]
        return others[0], kind.includes_none
    return kind, False


def _blank(kind: inspect.Type, may_be_null: bool, place: str) -> Any:
    """Return what a key with no value means, or raise `ValueError` if its type needs one."""
    if isinstance(kind, inspect.StructType | inspect.DictType):
        return {}
    if isinstance(kind, inspect.AnyType) or is_text(kind):
        return "" if is_text(kind) and not may_be_null else None
    raise ValueError(f"`{place}` has no value: give one, or leave the key out")


def _is_key(start: Any, items: list[Any]) -> bool:
    return isinstance(start, yaml.MappingStartEvent) and not len(items) % 2


def _mapping(items: list[Any]) -> dict[str, Any]:
    """Build a mapping from alternating keys and values, and apply YAML's `<<` merges."""
    own: dict[str, Any] = {}
    merged: dict[str, Any] = {}
    for (line, key), value in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key, str):
            raise ValueError(f"{line}: a key must be text")
        if key in own:
            raise ValueError(f"{line}: the key `{key}` occurs twice")
        others = value if isinstance(value, list) else [value]
        if key == "<<" and all(isinstance(other, dict) for other in others):
            for other in others:
                merged = other | merged
        else:
            own[str(key)] = value
    return merged | own
