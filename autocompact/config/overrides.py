"""Reads recipe files and `key=value` overrides into mappings, with each value typed by its key."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import cache, reduce
from pathlib import Path
from typing import Any, cast

import msgspec
from msgspec import inspect

from autocompact.config import Config
from autocompact.errors import UserError
from autocompact.utils.files import read_yaml
from autocompact.utils.typed_yaml import MOST_DEPTH, Plain, is_text, kind_within, parse, typed

type Settings = dict[str, Any]

_MOST_EXPANDED = 1_000_000  # The most characters to which `${...}` may expand a value.
_NO_FILTER = "is empty, which would keep every task: name some, or set it to null"


def read_recipe(path: Path) -> Settings:
    """Read a recipe file into nested mappings. Its `${...}` references are left unresolved."""
    return _checked(read_yaml(path, _recipe_type()))


def read_override(word: str) -> Settings:
    """Parse one override, such as `limits.steps=10`, into nested mappings."""
    if not (found := re.fullmatch(r"([^=\s]+)=(.*)", word, re.DOTALL)):
        raise UserError(f"`{word[:200]}` is not of the form key=value")
    place, text = found.groups()
    if len(keys := place.split(".")) > MOST_DEPTH:
        raise UserError(f"`{place[:200]}` is nested more than {MOST_DEPTH} deep")
    if not text.strip():
        raise UserError(f"`{place}` has no value: give one, or null to unset it")
    kind = reduce(kind_within, keys, _recipe_type())
    try:
        value = typed(
            Plain(text) if is_text(kind) and text[0] not in "'\"" else parse(text), kind, place
        )
    except ValueError as error:
        raise UserError(f"{place}: {error}") from error
    return _checked(reduce(lambda inner, key: {key: inner}, reversed(keys), value))


def leaves(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each value that is not a mapping, with the keys that lead to it."""
    if not isinstance(value, dict):
        yield keys, value
        return
    for key, item in value.items():
        yield from leaves(item, (*keys, key))


def check_references(sources: Sequence[Settings]) -> None:
    """Raise `UserError` if `${...}` references would expand to an enormous value.

    A reference is matched to keys by its last name alone, so the estimated size errs on the high
    side.
    """
    texts = [(keys, str(value)) for source in sources for keys, value in leaves(source)]
    asking = [(keys, re.findall(r"(\w+)(?:\[\d+\])*\}", t)) for keys, t in texts if "${" in t]

    @cache
    def size(name: str, depth: int) -> float:
        if depth > MOST_DEPTH // 4:
            return 1  # This may be a cycle, which OmegaConf reports itself.
        named = (sum(size(n, depth + 1) for n in names) for keys, names in asking if name in keys)
        return max(1, math.fsum(named))

    for keys, _ in asking:
        if size(keys[-1], 0) * 100 > _MOST_EXPANDED:
            raise UserError(f"{'.'.join(keys)}: its ${{...}} repeat too much")


@cache
def _recipe_type() -> inspect.Type:
    """Return the type of a recipe, whose arms and stages take a recipe's keys."""
    plain = cast(inspect.StructType, inspect.type_info(Config))

    def with_parts(part: inspect.Type) -> inspect.Type:
        parts = inspect.DictType(inspect.StrType(), part)
        fields = [
            msgspec.structs.replace(each, type=parts) if each.name in ("arms", "stages") else each
            for each in plain.fields
        ]
        return msgspec.structs.replace(plain, fields=tuple(fields))

    return with_parts(with_parts(plain))


def _checked(settings: Settings) -> Settings:
    """Return the settings, but refuse an empty `tasks.ids` or `tasks.repos`."""
    for keys, value in leaves(settings):
        if keys[-2:] in (("tasks", "ids"), ("tasks", "repos")) and value == []:
            raise UserError(f"{'.'.join(keys)} {_NO_FILTER}")
    return settings
