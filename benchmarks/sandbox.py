"""Our Docker sandbox against mini-swe-agent's, and our grader against the official harness.

All run on the tests' small image, in a daemon of their own, which needs root.
"""

import asyncio
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import docker

from autocompact.config import Config
from autocompact.environments.sandboxes import Sandboxes
from autocompact.grading.grader import Grading
from autocompact.tasks.rows import task_from_row
from autocompact.tools.built_in import bash
from benchmarks import ROOT, Line, line
from testkit.daemon import CALC_ROW, Daemon, build_calc, eval_script, own_daemon

COMMANDS = {
    "command": ["echo hello", "ls", "cat calc.py", "grep -rn add tests", "git log --oneline"],
    "command_large_output": ["seq 30000"],
}
_CLEAN_UP = "swebench.harness.run_evaluation.cleanup_container"
ROUNDS = {"command": 40, "command_large_output": 40, "start": 10, "grade": 5}


CASES = [*ROUNDS]


def measure(cases: Sequence[str]) -> Iterator[Line]:
    with daemon(), tempfile.TemporaryDirectory() as folder, chdir(folder):
        yield from (found for found in asyncio.run(_measure()) if found["case"] in cases)


@contextmanager
def daemon() -> Iterator[Daemon]:
    os.environ["MSWEA_SILENT_STARTUP"] = "1"
    subprocess.run([ROOT / "launch/setup-tests.sh"], check=True, stdout=sys.stderr)
    with own_daemon() as started:
        os.environ["DOCKER_HOST"] = f"unix://{started.folder}/socket"
        build_calc(started)
        yield started


async def _measure() -> list[dict[str, Any]]:
    from minisweagent.environments.docker import DockerEnvironment
    from swebench.harness.run_evaluation import run_instance
    from swebench.harness.utils import make_test_spec

    logging.getLogger("minisweagent").setLevel(logging.WARNING)
    row = CALC_ROW | eval_script(CALC_ROW["test_cmd"])
    task, sandboxes = task_from_row(row, Path()), Sandboxes(Config())
    await sandboxes.environment(task)
    client, found = docker.from_env(), []

    def start_peer() -> Any:
        # Its settings for SWE-bench, less the conda activation that it pays for in every command.
        return DockerEnvironment(image=row["image"], cwd="/testbed", interpreter=["bash", "-c"])

    def stop_peer(peer: Any) -> None:
        client.api.remove_container(peer.container_id, force=True)
        peer.container_id = None  # Its own clean-up would go on in the background for a minute.

    peer = start_peer()
    async with sandboxes.open(task) as workspace:
        for case, commands in COMMANDS.items():

            async def ours(commands: list[str] = commands) -> object:
                return [await bash(workspace.sandbox, 60, command) for command in commands]

            def theirs(commands: list[str] = commands) -> object:
                return [peer.execute({"command": command})["output"] for command in commands]

            found.append(await _compare(case, ours, theirs, len(commands)))
    stop_peer(peer)

    async def our_life() -> object:
        async with sandboxes.open(task) as workspace:
            return await bash(workspace.sandbox, 60, "echo up")

    def their_life() -> object:
        output = (peer := start_peer()).execute({"command": "echo up"})["output"]
        stop_peer(peer)
        return output

    async def our_grade() -> object:
        return (await Grading(Config(), sandboxes).grade(task, task.gold_patch.encode())).resolved

    def their_grade() -> object:
        spec = make_test_spec(row | {"repo": "", "version": ""})
        prediction = {"instance_id": task.id, "model_patch": task.gold_patch}
        # Otherwise it idles for 15 seconds, as its container ignores the request to stop.
        with patch(_CLEAN_UP, lambda _, container, __: container.remove(force=True)):
            _, report = run_instance(spec, prediction, client, str(time.time_ns()))
        return report[task.id]["resolved"]

    found.append(await _compare("start", our_life, their_life))
    return [*found, await _compare("grade", our_grade, their_grade)]


async def _compare(
    case: str, ours: Callable[[], Awaitable[object]], theirs: Callable[[], object], parts: int = 1
) -> dict[str, Any]:
    """Medians in seconds. The two take turns, and must give the same result."""
    our_times, their_times = [], []
    for _ in range(ROUNDS[case]):
        began = time.perf_counter()
        result = await ours()
        middle = time.perf_counter()
        if result != theirs():
            raise RuntimeError(f"the two sides of `{case}` disagree")
        our_times.append((middle - began) / parts)
        their_times.append((time.perf_counter() - middle) / parts)
    return line(case, median(our_times), median(their_times))
