"""Episodes a second through a chat endpoint and Docker, against mini-swe-agent. It needs root.

Both run the same commands on a real project, keep their trajectory on disk, and must end with the
same changes. Neither grades. Scripts have the recorded runs' numbers of turns, reply lengths and
share of commands that only read; no command runs the project's tests, which would hide the rest.
"""

import asyncio
import logging
import os
import random
import re
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import AsyncMock, patch

import docker

from autocompact.config import Config, ContextConfig, LimitsConfig, PolicyConfig
from autocompact.environments.host import host_parts
from autocompact.environments.sandboxes import Sandboxes
from autocompact.episode import Episode, Grade
from autocompact.grading.grader import Grading
from autocompact.models.load import load_policy
from autocompact.rollout.runner import Attempt, Runner
from autocompact.tasks.rows import task_from_row
from autocompact.tasks.task import SourceRelease, Task
from autocompact.utils.files import read_rows
from benchmarks import Line, line
from benchmarks.endpoint import Script, serving, statement
from benchmarks.recorded import recorded
from benchmarks.sandbox import daemon
from testkit import shared
from testkit.daemon import CALC_ROW, GIT, Daemon, run_step
from testkit.tasks import local_task

PROJECTS = {"episodes": "sympy", "episodes_small": "pallets", "episodes_large": "django"}
_AT_ONCE = 6
_WINDOW = 10**6  # So large that neither side compacts.
_READING = 0.47  # Of the recorded runs' commands.


def measure(cases: Sequence[str]) -> Iterator[Line]:
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # Or it fetches one.
    with daemon() as started:
        for case in cases:
            with tempfile.TemporaryDirectory() as name:
                files = _build(started, PROJECTS[case], folder := Path(name))
                yield _compare(case, files, folder)


def _build(started: Daemon, project: str, folder: Path) -> list[str]:
    names = [row["instance_id"] for _, row in read_rows(shared("tasks/local.jsonl"))]
    repository = local_task(next(name for name in names if name.startswith(project))).repository
    assert isinstance(repository, SourceRelease)
    source = host_parts(repository).tree
    assert source
    tree = shutil.copytree(source, folder / "image/tree", symlinks=True)
    commit = run_step(f"git init -q; git add -Af; {GIT} commit -qm base")
    steps = ["FROM team/debian", "COPY tree /testbed", "WORKDIR /testbed", commit]
    started.build(f"team/{project}", steps, tree.parent)
    return sorted(str(path.relative_to(tree)) for path in tree.rglob("*") if path.is_file())


def _script(written: Sequence[int], sources: Sequence[str], draw: random.Random) -> Script:
    turns = []
    for turn, tokens in enumerate(written):
        file = draw.choice(sources)
        reads = [f"sed -n 1,80p {file}", f"grep -n import {file} | head", f"ls {Path(file).parent}"]
        writes = [f"echo '# turn {turn}' >> {file}", f"cp {file} /tmp/copy.py && wc /tmp/copy.py"]
        turns.append(("word " * tokens, draw.choice(reads if draw.random() < _READING else writes)))
    return turns


def _compare(case: str, files: list[str], folder: Path) -> Line:
    draw, image = random.Random(0), f"team/{PROJECTS[case]}"
    sources = [file for file in files if re.fullmatch(r"[\w/]+\.py", file)]
    scripts = [_script(run.written, sources, draw) for run in recorded()]
    rows = (
        CALC_ROW | {"instance_id": str(n), "problem_statement": statement(n), "image": image}
        for n in range(len(scripts))
    )
    tasks = [task_from_row(row, Path()) for row in rows]
    Sandboxes(Config()).prepare(tasks[0])
    with serving(scripts) as url:
        peer, policy = _Peer(url, image, folder), PolicyConfig("chat", "scripted", url)
        context, limits = ContextConfig("none", _WINDOW), LimitsConfig(steps=1000)
        settings: dict[str, Any] = {"policy": policy, "context": context, "limits": limits}
        began = time.perf_counter()
        episodes = asyncio.run(
            play(Config(out=str(folder), concurrency=_AT_ONCE, **settings), tasks)
        )
        middle = time.perf_counter()
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            patches = list(pool.map(peer.run, tasks))
        ended = time.perf_counter()
    added = re.compile(r"^\+.*", re.MULTILINE).findall
    if [added(episode.patch.decode()) for episode in episodes] != [*map(added, patches)]:
        raise RuntimeError(f"the two sides of `{case}` disagree")
    ours, theirs = len(tasks) / (middle - began), len(tasks) / (ended - middle)
    return line(case, ours, theirs, ratio=ours / theirs, files=len(files))


async def play(config: Config, tasks: Sequence[Task]) -> list[Episode]:
    policy = load_policy(config)
    runner, attempts = Runner(config, policy), [Attempt("arm", t.id, t, 0, 0) for t in tasks]
    with patch.object(Grading, "grade", AsyncMock(return_value=Grade(False))):
        episodes = await asyncio.gather(*map(runner.run, attempts))
    await policy.close()
    if failed := [e for e in episodes if e.reason != "submitted" or e.failures]:
        raise RuntimeError(f"an episode ended with {failed[0].reason}: {failed[0].failures}")
    return episodes


class _Peer:
    """As its batch runner for SWE-bench works: a thread for each episode, and one save."""

    def __init__(self, url: str, image: str, folder: Path) -> None:
        import litellm
        from minisweagent.agents.default import DefaultAgent
        from minisweagent.config import get_config_from_spec
        from minisweagent.environments.docker import DockerEnvironment
        from minisweagent.models.litellm_model import LitellmModel

        litellm.suppress_debug_info = True  # It would print a line among the results at each turn.
        logging.getLogger("minisweagent").setLevel(logging.WARNING)
        stock, access = get_config_from_spec("swebench"), {"api_base": url, "api_key": "none"}
        model = stock["model"] | {"model_name": "openai/scripted", "cost_tracking": "ignore_errors"}
        self._folder, self._api = folder, docker.from_env().api
        self._start = lambda: DefaultAgent(
            LitellmModel(**model | {"model_kwargs": access, "context_window": _WINDOW}),
            DockerEnvironment(image=image, cwd="/testbed", interpreter=["bash", "-c"]),
            **stock["agent"],
        )

    def run(self, task: Task) -> str:
        agent = self._start()
        submission: str = agent.run(task.statement)["submission"]
        agent.save(self._folder / f"{task.id}.json")
        self._api.remove_container(agent.env.container_id, force=True)
        agent.env.container_id = None  # Its own clean-up would go on for a minute.
        return submission
