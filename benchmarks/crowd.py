"""512 episodes at once in one process, each in a real sandbox: how late its event loop wakes.

There is no peer, so `peer` is the limit that we set ourselves. Replies take 8 s on average.
"""

import asyncio
import gc
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import quantiles
from typing import Any

from autocompact.config import Config, PolicyConfig, SandboxConfig
from autocompact.environments.sandboxes import Sandboxes
from autocompact.models.chat import ChatPolicy
from autocompact.tasks.rows import task_from_row
from benchmarks import Line, line
from benchmarks.endpoint import serving, statement
from benchmarks.episodes import play
from benchmarks.sandbox import daemon
from testkit.tasks import task_row

BACKENDS: dict[str, Any] = {"crowd": "bubblewrap", "crowd_docker": "docker"}
_EPISODES, _REPLY_SECONDS, _TICK, _LIMIT = 512, 8, 0.01, 0.5
_SCRIPT = [("word " * 300, "seq 600"), ("word " * 300, "cat calc.py")] * 3


def measure(case: str) -> Line:
    sandbox = SandboxConfig(BACKENDS[case])
    rows = (task_row(instance_id=str(n), problem_statement=statement(0)) for n in range(_EPISODES))
    tasks, delays = [task_from_row(row, Path()) for row in rows], []

    async def run(config: Config) -> None:
        playing = asyncio.create_task(play(config, tasks))
        while not playing.done():
            began = time.perf_counter()
            await asyncio.sleep(_TICK)
            delays.append(time.perf_counter() - began - _TICK)
        playing.result()

    with (
        daemon() if sandbox.backend == "docker" else nullcontext(),
        tempfile.TemporaryDirectory() as out,
        serving([_SCRIPT], _REPLY_SECONDS) as url,
    ):
        policy = PolicyConfig("chat", "scripted", url)
        config = Config(out=out, concurrency=_EPISODES, policy=policy, sandbox=sandbox)
        Sandboxes(config).prepare(tasks[0])
        ChatPolicy(policy)  # Its libraries take a second to load, once.
        gc.freeze()  # As an episode worker does.
        began, working = time.perf_counter(), time.process_time()
        asyncio.run(run(config))
    seconds = time.perf_counter() - began
    busy = (time.process_time() - working) / seconds
    usual = quantiles(delays, n=100)[98]
    return line(case, max(delays), _LIMIT, percentile_99=usual, busy=busy, seconds=seconds)
