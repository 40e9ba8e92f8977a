"""Loading a user's own tool, reward or other part by the name that a recipe gives it.

A name is `file.py:Name` or `package.module:Name`. An object that is given in Python gets a name
for as long as its job runs, so that the rest of the code deals with names alone.
"""

import inspect
import itertools
import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from autocompact.errors import UserError
from autocompact.utils.files import read_text
from autocompact.utils.hashing import digest

_OBJECT = "<object"
_numbers = itertools.count(1)
_objects: dict[str, object] = {}
_received: dict[str, tuple[str, str]] = {}  # On a Ray worker: the driver's files, by their names.
_texts: dict[Path, str] = {}  # The files that running jobs have read.
_jobs: set[object] = set()  # One token for each `pinned` block that is open.


def is_plugin(name: str) -> bool:
    """Return whether the name has the form of a plug-in's."""
    return is_object(name) or bool(re.fullmatch(r"(.+\.py|[\w.]+):[\w.]+", name))


def is_object(name: str) -> bool:
    """Return whether the name stands for an object that was given in Python."""
    return name.startswith(_OBJECT)


def load(name: str, key: str) -> Any:
    """Return what the name stands for. Errors mention `key`, the setting that holds the name."""
    if name in _objects:
        return _objects[name]
    if is_object(name):
        raise UserError(
            f"{key} was given as an object in Python: give it again, or as FILE.py:Name"
        )
    if ":" not in name:
        raise UserError(f"{key}: {name} must have the form FILE.py:Name or package.module:Name")
    try:
        if not (file := _file(name)):
            return pkgutil.resolve_name(name)
        defined = vars(_module(*file))
    except Exception as error:  # The user's file may raise anything as it runs.
        is_missing = isinstance(error, ModuleNotFoundError)
        hint = ": install that, or put its folder in PYTHONPATH" if is_missing else ""
        raise UserError(f"{key}: cannot load {name} ({error!r}){hint}") from error
    if (wanted := name.rpartition(":")[2]) not in defined:
        close = "".join(f": did you mean {each}?" for each in get_close_matches(wanted, defined, 1))
        raise UserError(f"{key}: cannot load {name}, as the file defines no {wanted}{close}")
    return defined[wanted]


def instance(name: str, key: str, method: str) -> Any:
    """Return the named object, or an instance of the named class. It must have that method."""
    found = load(name, key)
    if isinstance(found, type):
        try:
            found = found()
        except Exception as error:
            advice = "name an instance of it, if it takes arguments"
            raise UserError(f"{key}: cannot make a {name} ({error!r}): {advice}") from error
    if not callable(getattr(found, method, None)):
        raise UserError(f"{key}: {name} has no `{method}` method")
    return found


def function(name: str, key: str, *arguments: str) -> Any:
    """Return the named function or callable object. It must take these arguments."""
    found = instance(name, key, "__call__")
    form = f"{key}: {name} must be a plain function of ({', '.join(arguments)})"
    if inspect.iscoroutinefunction(found) or inspect.iscoroutinefunction(found.__call__):
        raise UserError(f"{form}, not an async one")
    try:
        inspect.signature(found).bind(*arguments)
    except TypeError as error:
        raise UserError(f"{form}: {error}") from None
    return found


@contextmanager
def named(thing: object) -> Iterator[str]:
    """Give an object a name that `load` knows until the block ends."""
    name = f"{_OBJECT} {next(_numbers)}>:{_title(thing)}"
    _objects[name] = thing
    try:
        yield name
    finally:
        del _objects[name]


@contextmanager
def pinned() -> Iterator[None]:
    """Read each file only once in this block, so that an edit cannot change a running job."""
    _jobs.add(job := object())
    try:
        yield
    finally:
        _jobs.remove(job)
        if not _jobs:
            _texts.clear()


def fingerprint(name: str) -> str:
    """Describe a plug-in by its content, so that a run is not resumed with a changed one."""
    if name in _objects:
        return f"{_title(_objects[name])}: hash {digest(_content(_objects[name]))[:12]}"
    if file := _file(name):
        return f"{name.rpartition(':')[2]}: file hash {digest(file[1])[:12]}"
    return name


@dataclass(frozen=True)
class Bundle:
    """Plug-ins on their way to a Ray worker, which may see neither their files nor the objects."""

    objects: dict[str, object]
    files: dict[str, tuple[str, str]]

    @classmethod
    def of(cls, names: Iterable[str]) -> Bundle:
        """Collect the named plug-ins. Those in a module must be installed on every node."""
        names = list(names)
        objects = {name: _objects[name] for name in names if name in _objects}
        return cls(objects, {name: file for name in names if (file := _file(name))})

    def install(self) -> None:
        """Make `load` find them in this process."""
        _objects.update(self.objects)
        _received.update(self.files)


def _file(name: str) -> tuple[str, str] | None:
    """Return the path and the text of the file that the name points into, if it does."""
    source = name.rpartition(":")[0]
    if name in _received or not source.endswith(".py"):
        return _received.get(name)
    path = Path(source).expanduser().absolute()
    text = _texts.get(path) or read_text(path)
    if _jobs:
        _texts[path] = text
    return str(path), text


@cache
def _module(path: str, text: str) -> ModuleType:
    """Run a file once for each text that it has had, so that a notebook sees an edit."""
    module = ModuleType(f"autocompact_plugin_{digest(path, text)[:12]}")
    module.__file__ = path
    # Dataclasses look for their module as they are made. Afterwards it must not be found, so that
    # Ray sends its classes by value.
    sys.modules[module.__name__] = module
    try:
        exec(compile(text, path, "exec"), vars(module))
    finally:
        sys.modules.pop(module.__name__, None)
    return module


def _title(thing: object) -> str:
    return getattr(thing, "__name__", type(thing).__name__)


def _content(thing: Any, depth: int = 4) -> object:
    """Return an object's code and its public settings, in a form that every process agrees on."""
    if thing is None or isinstance(thing, str | bytes | int | float | Path):
        return repr(thing)
    if not depth:
        return _title(thing)
    inner = partial(_content, depth=depth - 1)
    if isinstance(thing, dict):
        return [[inner(key), inner(value)] for key, value in thing.items()]
    if isinstance(thing, list | tuple):
        return [*map(inner, thing)]
    if isinstance(thing, partial):
        return inner([thing.func, thing.args, thing.keywords])
    if inspect.ismethod(thing):
        return _content(thing.__self__, depth)
    if inspect.isfunction(thing):
        return _function_content(thing)
    if isinstance(thing, type):
        own = (kind for kind in thing.__mro__ if not _is_library(kind))
        members = [pair for kind in own for pair in vars(kind).items() if _counts(*pair)]
        return [thing.__name__, *([key, _content(value, 2)] for key, value in members)]
    settings = {key: item for key, item in getattr(thing, "__dict__", {}).items() if key[0] != "_"}
    return [_content(type(thing), depth), inner(settings)]


def _function_content(function: Any) -> object:
    """Return a function's bytecode, with the plain values that it reads from around it."""
    code, around = function.__code__, dict[str, object]()
    with suppress(ValueError):  # A variable of the enclosing function has no value yet.
        found = inspect.getclosurevars(function)
        around = {**found.globals, **found.nonlocals}
    plain = sorted((k, repr(v)) for k, v in around.items() if isinstance(v, str | int | float))
    values = [code.co_consts, function.__defaults__, function.__kwdefaults__]
    return [code.co_code, code.co_names, plain, _content(values, 2)]


def _is_library(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("autocompact", *sys.stdlib_module_names)


def _counts(name: str, member: object) -> bool:
    """Return whether a class's member is a method or a public setting."""
    return inspect.isfunction(member) or not name.startswith("_")
