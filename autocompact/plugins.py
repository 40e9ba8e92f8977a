"""A user's own class, named as `package.module:Class` or `file.py:Class`."""

import pkgutil
import runpy
from pathlib import Path
from typing import Any

from autocompact.errors import UserError


def load_class(place: str, key: str) -> Any:
    """`key` is the setting that names it."""
    source, _, name = place.rpartition(":")
    try:
        if source.endswith(".py"):
            return runpy.run_path(str(Path(source).expanduser()))[name]
        return pkgutil.resolve_name(place)
    except (OSError, ImportError, KeyError, AttributeError, ValueError, SyntaxError) as error:
        raise UserError(f"{key}: cannot load {place} ({error!r})") from error
