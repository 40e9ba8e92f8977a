"""A chat endpoint in a process of its own, which answers with scripted commands."""

import asyncio
import json
import multiprocessing
import random
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from aiohttp import web

from autocompact.episode import ToolCall
from testkit.chat_api import chat_response

PEER_SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && git diff"
type Script = Sequence[tuple[str, str]]  # Each turn's text and command.


def statement(script: int) -> str:
    return f"Follow script {script}."


@contextmanager
def serving(scripts: Sequence[Script], seconds: float = 0) -> Iterator[str]:
    """Its URL. A reply takes `seconds` on average."""
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        start = multiprocessing.get_context("fork").Process
        (server := start(target=_serve, args=(listener, scripts, seconds))).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            server.kill()
            server.join()


def _serve(listener: socket.socket, scripts: Sequence[Script], seconds: float) -> None:
    async def answer(request: web.Request) -> web.Response:
        body = await request.json()
        [number] = re.findall(r"Follow script (\d+)", json.dumps(body["messages"][:2]))
        script, turn = scripts[int(number)], sum(m["role"] == "tool" for m in body["messages"])
        text, command = script[turn] if turn < len(script) else ("", PEER_SUBMIT)
        submits = turn == len(script) and len(body["tools"]) > 1
        call = ToolCall("submit") if submits else ToolCall("bash", {"command": command})
        await asyncio.sleep(random.uniform(0, 2 * seconds))
        return web.json_response(chat_response(call, content=text) | {"model": body["model"]})

    app = web.Application(client_max_size=1 << 26)
    app.router.add_post("/v1/chat/completions", answer)
    web.run_app(app, sock=listener, print=None, access_log=None, backlog=4096)
