"""Finding bundled files, reading users' files, and writing files that survive a kill."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from autocompact.errors import UserError

_PACKAGE = Path(__file__).parent
# A wheel holds recipes/, configs/, judge/ and envs/ inside the package; a checkout, beside it.
BUNDLED = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent


def find(name: str, folder: str, suffix: str) -> Path:
    """The file at the path `name`, or else the bundled one of that name."""
    for path in (Path(name).expanduser(), BUNDLED / folder / f"{name.lower()}{suffix}"):
        if path.is_file():
            return path
    known = ", ".join(sorted(path.stem for path in (BUNDLED / folder).glob(f"*{suffix}")))
    raise UserError(f"{name} is neither a file nor one of the bundled {folder} ({known})")


def find_model(name: str) -> str:
    """A model's folder, or `name` itself where that may be a hub id."""
    for path in (Path(name).expanduser(), BUNDLED / "configs/models" / name):
        if path.is_dir():
            return str(path.absolute())
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError(f"there is no model folder {name}")
    return name


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text: {error}") from error


def read_yaml(path: Path) -> DictConfig:
    try:
        content = OmegaConf.create(read_text(path))
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(content, DictConfig):
        raise UserError(f"{path} must hold `key: value` lines, not a list")
    return content


def read_settings[Record](path: Path, kind: type[Record]) -> Record:
    """A YAML file that a person edits. Its text stays as it is, with no `${...}` filled in."""
    try:
        return msgspec.yaml.decode(read_text(path), type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"{path}: {error}") from error


def read_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """The rows of a Parquet, JSONL or JSON file, each with its place for error messages."""
    if path.suffix.lower() == ".parquet":
        yield from _read_parquet(path)
        return
    place = str(path)
    try:
        with path.open(encoding="utf-8-sig") as file:
            first = next(filter(None, map(str.strip, file)), "")
            file.seek(0)
            if first.startswith("["):
                for number, row in enumerate(msgspec.json.decode(file.read()), 1):
                    yield f"{path}, row {number}", row
            elif first == "{":  # One row, spread over lines.
                yield place, msgspec.json.decode(file.read())
            else:
                for number, line in enumerate(file, 1):
                    place = f"{path}, line {number}"
                    if line.strip():
                        yield place, msgspec.json.decode(line)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text: {error}") from error
    except (msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"{place}: {error}") from error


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
    """`datasets` stores objects of varying shape in JSON columns, at any depth."""
    if value is None or "arrow.json" not in str(kind):
        return value
    if isinstance(value, dict):
        return {key: _with_json_decoded(item, kind[key].type) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_json_decoded(item, kind.value_type) for item in value]
    return msgspec.json.decode(value)


def write_atomically(path: Path, content: bytes, sync: bool = True) -> None:
    """Without `sync` the file survives a kill, but perhaps not a power cut."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")  # Writers may race.
    with partial.open("wb") as file:
        file.write(content)
        if sync:
            file.flush()
            os.fsync(file.fileno())
    partial.replace(path)


def append_line(path: Path, value: object) -> None:
    with path.open("ab") as file:
        file.write(msgspec.json.encode(value) + b"\n")


def whole_lines(path: Path) -> list[bytes]:
    """What `append_line` wrote, without a last line that a kill cut short."""
    return path.read_bytes().split(b"\n")[:-1] if path.exists() else []


def drop_cut_line(path: Path) -> None:
    """Before appending to a file that a kill may have left."""
    if path.exists() and not (content := path.read_bytes()).endswith(b"\n"):
        os.truncate(path, content.rfind(b"\n") + 1)


def read_json[Record](path: Path, kind: type[Record]) -> Record:
    """A file that `write_json` made."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except msgspec.DecodeError as error:
        raise UserError(f"{path} is damaged: {error}") from error


def write_json(path: Path, value: object) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which appears at `path` only once it is whole."""
    partial = path.with_name(f".{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    yield partial
    shutil.rmtree(path, ignore_errors=True)
    partial.rename(path)
