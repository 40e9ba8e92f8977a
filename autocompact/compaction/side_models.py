"""Small models that a strategy runs in this process, shared by all of its episodes."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from autocompact.errors import UserError
from autocompact.utils.files import find_model

type Loader = Callable[[str], Any]

_THREAD = ThreadPoolExecutor(1)  # Their tokenizers are not thread-safe.


async def with_model[Result](load: Loader, name: str, work: Callable[[Any], Result]) -> Result:
    """Do work with a loaded model on the one thread that may use it."""
    return await asyncio.wrap_future(_THREAD.submit(lambda: work(loaded(load, name))))


@cache
def loaded(load: Loader, name: str) -> Any:
    """Return a model, which is loaded once in each process."""
    try:
        return load(find_model(name))
    except (OSError, ValueError) as error:
        raise UserError(f"no model can be loaded from {name}: {error}") from error
