"""Finds bundled files, reads users' files, and writes files that survive a killed process."""

import json
import os
import re
import secrets
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from autocompact.errors import UserError
from autocompact.utils.typed_yaml import parse, typed

_PACKAGE = Path(__file__).parents[1]
# A wheel holds recipes/, configs/, judge/ and envs/ inside the package; a checkout, beside it.
BUNDLED = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def find(name: str, folder: str, suffix: str) -> Path:
    """Return the file at the path `name`, or else the bundled file of that name in `folder`."""
    for path in (Path(name).expanduser(), BUNDLED / folder / f"{name.lower()}{suffix}"):
        if path.is_file():
            return path
    known = ", ".join(sorted(path.stem for path in (BUNDLED / folder).glob(f"*{suffix}")))
    raise UserError(f"{name} is neither a file nor one of the bundled {folder} ({known})")


def find_model(name: str) -> str:
    """Return a model's folder, or `name` itself if it may be a Hugging Face id."""
    for path in (Path(name).expanduser(), BUNDLED / "configs/models" / name):
        if path.is_dir():
            return str(path.absolute())
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError(f"there is no model folder {name}")
    return name


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text: {error}") from error


def read_yaml(path: Path, kind: msgspec.inspect.Type, guess: bool = True) -> dict[str, Any]:
    """Return a YAML file's keys, each read by the type that `kind` gives it."""
    try:
        content = typed(parse(read_text(path)), kind, guess=guess)
    except ValueError as error:
        raise UserError(f"{path}: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold `key: value` lines")
    return content


def read_settings[Record](path: Path, kind: type[Record], guess: bool = True) -> Record:
    """Read a YAML file that a person edits into a `kind`. No `${...}` in it is resolved."""
    content = read_yaml(path, msgspec.inspect.type_info(kind), guess)
    try:
        return msgspec.convert(content, kind, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f"{path}: {error}") from error


def read_rows(path: Path, by_hand: bool = True) -> Iterator[tuple[str, Any]]:
    """Yield each row of a Parquet, JSONL or JSON file, after its place for error messages.

    `by_hand` says that a person may have written the file. A key that occurs twice is then refused,
    which makes reading slower.
    """

    def decode(text: str) -> Any:
        value = msgspec.json.decode(text)
        return json.loads(text, object_pairs_hook=_unique) if by_hand else value

    if path.suffix.lower() == ".parquet":
        yield from _read_parquet(path)
        return
    place = str(path)
    try:
        with path.open(encoding="utf-8-sig") as file:
            first = next(filter(None, map(str.strip, file)), "")
            file.seek(0)
            if first.startswith("["):
                for number, row in enumerate(decode(file.read()), 1):
                    yield f"{path}, row {number}", row
            elif first.startswith("{") and first[-1] in "{[,":  # One row spans the lines.
                yield place, decode(file.read())
            else:
                for number, line in enumerate(file, 1):
                    place = f"{path}, line {number}"
                    # Files that were joined with `cat` keep their byte-order marks.
                    if text := line.removeprefix("\ufeff").strip():
                        yield place, decode(text)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text: {error}") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{place}: {error}") from error


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key `{key}` occurs twice")
    return found


def _read_parquet(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        kind = pyarrow.struct(file.schema_arrow)
        rows = (row for batch in file.iter_batches(32) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"{path}, row {number}", _with_json_decoded(row, kind)
    except (pyarrow.ArrowException, msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {error}") from error


def _with_json_decoded(value: Any, kind: Any) -> Any:
    """Decode the JSON columns, at any depth, in which `datasets` stores irregular objects."""
    if value is None or "arrow.json" not in str(kind):
        return value
    if isinstance(value, dict):
        return {key: _with_json_decoded(item, kind[key].type) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_json_decoded(item, kind.value_type) for item in value]
    return msgspec.json.decode(value)


def write_atomically(path: Path, content: bytes, sync: bool = True) -> None:
    """Write a file so that a reader sees either its old content or all of the new.

    Without `sync`, the file survives a killed process, but perhaps not a power cut.
    """
    # The temporary name is random, because several processes may write the same file at once.
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            if sync:
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None
    partial.replace(path)


def append_line(path: Path, value: object) -> None:
    """Append the value to a file as one line of JSON."""
    try:
        with path.open("ab") as file:
            file.write(msgspec.json.encode(value) + b"\n")
    except OSError as error:  # A full disk's error does not name the file.
        raise OSError(error.errno, error.strerror, str(path)) from None


def whole_lines(path: Path) -> list[bytes]:
    """Return the file's complete lines, without a last one that a killed process cut short."""
    return path.read_bytes().split(b"\n")[:-1] if path.exists() else []


def drop_cut_line(path: Path) -> None:
    """Remove a last line that a killed process cut short, so that the file can be appended to."""
    if path.exists() and not (content := path.read_bytes()).endswith(b"\n"):
        os.truncate(path, content.rfind(b"\n") + 1)


def read_json[Record](path: Path, kind: type[Record]) -> Record:
    """Read a file that `write_json` wrote into a `kind`, or raise `UserError` if it is damaged."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except msgspec.DecodeError as error:
        raise UserError(f"{path} is damaged: {error}") from error


def write_json(path: Path, value: object) -> None:
    """Write the value atomically as indented JSON."""
    write_atomically(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def harmless(text: str) -> str:
    """Escape control characters, so that printing the text cannot control the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
