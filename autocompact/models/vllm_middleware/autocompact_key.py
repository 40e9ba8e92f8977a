"""Middleware that makes a vLLM server ask for its key on every route.

vLLM's own check covers `/v1` and a few other prefixes. It leaves open routes such as
`/invocations`, which generates text too. The `vllm` program may belong to another environment
than ours, so this file has a folder to itself, for PYTHONPATH, and imports nothing of ours.
"""

import os
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.responses import JSONResponse


class RequireKey:
    """ASGI middleware that admits only requests with the key in `VLLM_API_KEY`."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        """Pass the request on if it has the key, and otherwise answer with HTTP 401."""
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        allowed = scope["type"] == "lifespan" or secrets.compare_digest(given, self._expected)
        app = self._app if allowed else JSONResponse({"error": "Unauthorized"}, 401)
        await app(scope, receive, send)
