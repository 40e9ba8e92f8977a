"""Sandboxes and jobs that die: nothing stays behind, and nothing is held against the policy."""

import asyncio
import os
import random
import signal
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from docker.errors import APIError
from images import CALC_IMAGE, CALC_ROW, IMAGE_TASK
from support import (
    AUTOCOMPACT,
    FIX,
    SUBMIT,
    Script,
    bash,
    make_config,
    overrides,
    play,
    running,
    sandboxes,
    wait_until,
    write_rows,
)

from autocompact.config import GrpoConfig
from autocompact.environments.workspace import Workspace
from autocompact.models.tokens import TokenPolicy
from autocompact.rl.rewards import advantages
from autocompact.rollout.runner import Attempt, Runner
from autocompact.sandbox import docker as docker_backend
from autocompact.sandbox.base import owner
from autocompact.sandbox.shell import START
from autocompact.utils.concurrency import for_each


def first_processes():
    """Process 1 of each sandbox that these tests have started."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(OSError, psutil.Error):
            status = Path(f"/proc/{process.pid}/status").read_text()
            if process.cmdline() == START and "\t1\nNSpgid" in status:
                found.append(process.pid)
    return found


def kill(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def remains(daemon):
    return {
        "containers": daemon.containers(),
        "shells": running(*START),
        "children": [child.pid for child in psutil.Process().children()],
        "mounts": Path("/proc/self/mountinfo").read_text(),
        "daemon's mounts": Path(f"/proc/{daemon.pid}/mounts").read_text().count("overlay2/"),
        "groups": sorted(Path("/sys/fs/cgroup").glob("pids/**/autocompact.*")),
    }


@pytest.mark.parametrize(
    "episodes", [30, pytest.param(1000, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])]
)
async def test_sandboxes_killed_at_random(backend, daemon, qwen, tmp_path, episodes):
    config = make_config(tmp_path, concurrency=6, retries=1, **backend)
    await sandboxes(backend).environment(IMAGE_TASK)
    before, rng, found = remains(daemon), random.Random(0), []
    # Every episode fixes the fault, in a patch of its own.
    script = Script(
        qwen, lambda request: (FIX, bash(f"echo {request.seed} > note; sleep 0.3"), SUBMIT)
    )
    runner = Runner(config, TokenPolicy(qwen, script, config.policy))

    async def run(member):
        found.append(await runner.run(Attempt("arm", "calc", IMAGE_TASK, member, member)))

    work = asyncio.create_task(for_each(range(episodes), run, 6))
    while not work.done():
        await asyncio.sleep(rng.expovariate(2))
        for pid in [pid for pid in first_processes() if rng.random() < 0.25]:
            kill(pid)
    await work
    outcomes = [episode.outcome for episode in found]
    assert len(outcomes) == episodes and "unresolved" not in outcomes
    assert any(episode.failures and episode.reward == 1 for episode in found)
    assert remains(daemon) == before
    print(f"{sum(len(e.failures) for e in found)} kills hit, {outcomes.count('error')} errors")


async def test_a_grader_that_dies_gives_no_reward_and_no_advantage(
    backend, qwen, tmp_path, monkeypatch
):
    group = [
        (await play(tmp_path, qwen, [(*calls, SUBMIT)], IMAGE_TASK, member=member, **backend))[0]
        for member, calls in enumerate([[FIX], [], []])
    ]
    real = Workspace.write

    async def dies_first(self, *arguments):
        [*map(kill, first_processes())]
        await real(self, *arguments)

    monkeypatch.setattr(Workspace, "write", dies_first)
    last, _ = await play(
        tmp_path, qwen, [(bash("touch a"), SUBMIT)], IMAGE_TASK, member=3, **backend
    )
    rewards = [episode.reward for episode in (*group, last)]
    assert (rewards, last.outcome) == ([1, 0, 0, None], "error")
    found = advantages(rewards, GrpoConfig())
    assert (
        found[3] is None and found[0] == pytest.approx(-2 * found[1]) and found[1] == found[2] < 0
    )


def test_a_job_that_is_killed_leaves_nothing(backend, daemon, tmp_path):
    tasks = write_rows(
        tmp_path / "tasks.jsonl", CALC_ROW | {"test_cmd": "sleep 300.2 & sleep 300.2"}
    )
    before = remains(daemon)
    with subprocess.Popen([AUTOCOMPACT, "grade", tasks, "gold", *overrides(backend)]) as job:
        try:
            wait_until(lambda: len(running("sleep", "300.2")) == 2, 120)
        finally:
            job.kill()
    wait_until(lambda: not running("sleep", "300.2") and not daemon.containers())
    # An empty control group stays until the next job starts.
    subprocess.run([AUTOCOMPACT, "prepare", "practice", "tasks.limit=1"], check=True)
    assert remains(daemon) == before


async def test_a_sandbox_that_is_cancelled_at_any_moment_leaves_nothing(backend, daemon):
    opener = sandboxes(backend)
    await opener.environment(IMAGE_TASK)
    before = remains(daemon)

    async def use():
        async with opener.open(IMAGE_TASK) as workspace:
            await workspace.sandbox.run("sleep 300", 300, 100)

    for delay in (0, 0.002, 0.01, 0.05, 0.2, 0.6):
        with suppress(TimeoutError):
            await asyncio.wait_for(use(), delay)
    assert remains(daemon) == before


async def test_a_creation_that_is_cancelled_is_removed_though_the_first_removal_fails(
    daemon, monkeypatch
):
    opener = sandboxes()
    await opener.environment(IMAGE_TASK)
    api, _ = docker_backend.daemon()
    other = api.create_container(
        CALC_IMAGE, "true", labels={docker_backend.LABEL: owner(os.getppid())}
    )
    created, release, removals = threading.Event(), threading.Event(), []
    create, remove = api.create_container, api.remove_container

    def slow_create(*arguments, **named):
        create(*arguments, **named)
        created.set()
        release.wait()

    def failing_remove(*arguments, **named):
        removals.append(arguments)
        if len(removals) == 1:
            raise APIError("device or resource busy")
        remove(*arguments, **named)

    monkeypatch.setattr(api, "create_container", slow_create)
    monkeypatch.setattr(api, "remove_container", failing_remove)
    opening = asyncio.create_task(opener.open(IMAGE_TASK).__aenter__())
    await asyncio.to_thread(created.wait)
    opening.cancel()
    asyncio.get_running_loop().call_later(0.1, release.set)
    await asyncio.gather(opening, return_exceptions=True)
    assert len(removals) >= 2
    assert [container["Id"] for container in daemon.containers()] == [other["Id"]]
    remove(other)


def test_the_next_job_removes_a_dead_job_s_containers_and_no_others(daemon):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as gone:
        owners = [owner(gone.pid), owner(), "elsewhere-1-1"]
    labels = [*({docker_backend.LABEL: name} for name in owners), {}]
    made = [daemon.api.create_container(CALC_IMAGE, "true", labels=each)["Id"] for each in labels]
    docker_backend.reap(daemon.api)
    assert {container["Id"] for container in daemon.containers()} == set(made[1:])
    [*map(daemon.api.remove_container, made[1:])]


async def test_a_full_disk_is_an_error_unless_the_agent_filled_it(daemon, qwen, tmp_path):
    """Every write to /dev/full fails as on a full disk, and the harness's probe is sent there."""
    write = "echo 1 > /dev/full"
    replies = [bash(write), bash(f"ln -s /dev/full /.probe; {write}")]
    # No disk has room for so large a sandbox, and any has for the second.
    short, _ = await play(tmp_path / "a", qwen, replies, IMAGE_TASK, sandbox={"memory_gb": 1e6})
    assert (short.steps, short.failures) == (1, ["the sandbox's disk is nearly full"])
    roomy, _ = await play(tmp_path / "b", qwen, replies, IMAGE_TASK, sandbox={"memory_gb": 0.25})
    assert (roomy.reason, roomy.reward) == ("sandbox_broken", 0)
