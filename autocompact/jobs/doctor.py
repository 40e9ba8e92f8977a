"""`autocompact doctor`: checks every node, and then a short rollout, before GPU-hours are spent."""

import asyncio
import platform
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import requires
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from autocompact.config import Config
from autocompact.environments.sandboxes import Sandboxes
from autocompact.episode import Episode
from autocompact.errors import InfrastructureError, UserError
from autocompact.grading.grader import Grading
from autocompact.jobs.sections import gpus_of, mode_of
from autocompact.records.folder import LIBRARIES, installed_versions
from autocompact.rl.batch import Batch
from autocompact.rl.samples import Scored
from autocompact.rollout.runner import Attempt
from autocompact.tasks.load import load_tasks
from autocompact.tasks.task import Task
from autocompact.utils.cache import run_on_host
from autocompact.utils.concurrency import for_each
from autocompact.utils.files import find_model
from autocompact.utils.hashing import digest
from autocompact.utils.stopping import run_loop

if TYPE_CHECKING:
    from autocompact.trainer.runtime import Runtime

_CUDA_13_DRIVER = 580
_GOLD_TRIES = 3  # Try several tasks, as some gold patches fail on every node.
_EPISODES = 8  # The trial rollout has this many, so that several replicas take part.


@dataclass(frozen=True)
class Finding:
    """The result of one check, on one node or on "all"."""

    place: str
    check: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Visit:
    """What the doctor checks on one node."""

    name: str
    versions: dict[str, str]
    has_gpus: bool
    tasks: Sequence[Task]  # It is empty if the node runs no episodes.
    needs_sandbox: bool


def examine(config: Config) -> Iterator[Finding]:
    """Yield the findings of every node, and then, for GRPO, that of a trial rollout."""
    tasks = load_tasks(config.tasks) if config.tasks.source else []
    scratch = Path(config.out, f".doctor-{secrets.token_hex(4)}")
    scratch.mkdir(parents=True)
    try:
        (scratch / "driver").touch()
        config = replace(config, out=str(scratch))
        findings = _on_ray(config, tasks) if config.runtime == "ray" else _here(config, tasks)
        yield from findings
        if config.job == "grpo" and all(finding.passed for finding in findings):
            yield _finding("all", "rollout", partial(trial_rollout, config, tasks))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _here(config: Config, tasks: Sequence[Task]) -> list[Finding]:
    return visit(config, Visit(platform.node(), _versions(), False, tasks, True))


def _on_ray(config: Config, tasks: Sequence[Task]) -> list[Finding]:
    import ray

    from autocompact.cluster.connection import join_cluster, within
    from autocompact.cluster.nodes import by_preference, live_nodes

    join_cluster(config.cluster, gpus_of(config))
    nodes, wanted, started = live_nodes(), config.cluster.sandbox_resource, {}
    hosts = [node for node in nodes if not wanted or wanted in node.resources]
    for node in nodes:
        own = [task for task in tasks if node in hosts and by_preference(hosts, task)[0] == node]
        own = own or list(tasks[: node in hosts])
        # A head or a GPU node may lack a sandbox. Any other node exists only to run them.
        needed = bool(wanted) or not node.resources & {"GPU", "node:__internal_head__"}
        asked = Visit(node.name, _versions(), "GPU" in node.resources, own, needed)
        started[node.name] = node.start(visit, config, asked)
    findings = []
    for name, answer in started.items():
        try:
            findings += within(config.cluster.timeout, "the visit", partial(ray.get, answer))
        except UserError as error:
            findings.append(Finding(name, "answers", False, str(error)))
        if not Path(config.out, digest(name)).exists():
            findings.append(Finding(name, "storage", False, "the driver cannot see what it wrote"))
    if tasks and not any(finding.check == "gold patch" for finding in findings):
        findings.append(Finding("all", "sandbox", False, "no node has a sandbox"))
    return findings


def visit(config: Config, asked: Visit) -> list[Finding]:
    """Check this node's versions, storage, GPUs and sandbox, and grade a gold patch on it."""
    check = partial(_finding, asked.name)
    findings = [
        check("versions", partial(_check_versions, config, asked.versions)),
        check("storage", partial(_check_storage, config, asked.name)),
    ]
    if asked.has_gpus and config.cluster.device == "cuda":
        findings.append(check("GPUs", partial(_check_gpus, config)))
    if asked.tasks:
        sandbox = check("sandbox", partial(_check_sandbox, config, asked.tasks))
        if sandbox.passed:
            return [*findings, sandbox, check("gold patch", partial(_grade, config, asked.tasks))]
        detail = f"it runs no episodes: {sandbox.detail}"
        has_none = not check("sandbox", partial(_check_sandbox, config, asked.tasks[:1])).passed
        optional = has_none and not asked.needs_sandbox
        findings.append(Finding(asked.name, "sandbox", True, detail) if optional else sandbox)
    return findings


def _finding(place: str, check: str, work: Callable[[], str]) -> Finding:
    """Run one check, which returns its detail if it passes and raises an error if it fails."""
    try:
        return Finding(place, check, True, work())
    except (UserError, InfrastructureError, OSError) as error:
        return Finding(place, check, False, " ".join(str(error).split()))


def _versions() -> dict[str, str]:
    return {"python": platform.python_version(), **installed_versions()}


def _check_versions(config: Config, drivers: dict[str, str]) -> str:
    own, wanted = _versions(), dict(drivers)
    if config.runtime == "ray" and config.cluster.device == "cuda":
        pins = (
            re.match(r"([\w-]+)(?:\[.*\])?==([\w.]+)", r) for r in requires("autocompact") or ()
        )
        wanted |= {pin[1]: pin[2] for pin in pins if pin and pin[1] in LIBRARIES}
    if wrong := [name for name in wanted if own.get(name) != wanted[name]]:
        raise UserError(
            "; ".join(f"{n} is {own.get(n, 'missing')}, not {wanted[n]}" for n in wrong)
        )
    return ", ".join(f"{name} {version}" for name, version in own.items())


def _check_storage(config: Config, name: str) -> str:
    scratch = Path(config.out)
    if not (scratch / "driver").exists():
        raise UserError(f"{scratch.parent} is not the folder that the driver sees")
    (scratch / digest(name)).touch()
    if config.policy.in_job:
        find_model(config.policy.model)
    return f"{scratch.parent} has {shutil.disk_usage(scratch).free >> 30} GiB free"


def _check_gpus(config: Config) -> str:
    query = "--query-gpu=memory.total,driver_version", "--format=csv,noheader,nounits"
    gpus = [line.split(", ") for line in run_on_host("nvidia-smi", *query).decode().splitlines()]
    least, driver = min(int(memory) for memory, _ in gpus) / 1024, gpus[0][1]
    if least < 0.97 * config.cluster.gpu_memory_gb:
        raise UserError(f"a GPU has {least:.0f} GiB, less than cluster.gpu_memory_gb")
    if int(driver.partition(".")[0]) < _CUDA_13_DRIVER:
        raise UserError(f"the driver is {driver}, and CUDA 13 needs {_CUDA_13_DRIVER} or later")
    return f"{len(gpus)} of {least:.0f} GiB, driver {driver}"


def _check_sandbox(config: Config, tasks: Sequence[Task]) -> str:
    sandboxes = Sandboxes(config)
    sandboxes.check(tasks, mode_of(config).network)
    return f"{sandboxes.backend(tasks[0])}, with room for its {len(tasks)} tasks"


def _grade(config: Config, tasks: Sequence[Task]) -> str:
    for task in tasks[:_GOLD_TRIES]:
        grader = Grading(config, Sandboxes(config), mode=mode_of(config))
        if (grade := run_loop(grader.grade(task, task.gold_patch.encode()))).resolved:
            return f"{task.id} is resolved"
    raise UserError(f"it does not resolve {task.id}: {grade.output[-300:]}")


def trial_rollout(config: Config, tasks: Sequence[Task]) -> str:
    """Sample a few short episodes, and check that the learner's log-probabilities agree."""
    from autocompact.jobs.grpo import start_runtime

    config = replace(config, limits=replace(config.limits, steps=2))
    gap = run_loop(_gap(config, tasks[0], start_runtime(config, tasks)))
    text = f"the sampler's and the learner's log-probabilities differ by {gap:.2g}"
    if not gap <= config.grpo.max_gap:
        raise UserError(f"{text}, above grpo.max_gap={config.grpo.max_gap:g}")
    return text


async def _gap(config: Config, task: Task, runtime: Runtime) -> float:
    """Return the mean absolute log-ratio of the learner to the sampler, on fresh episodes."""
    try:
        await runtime.publish(0)
        attempts = [Attempt("trial", task.id, task, n, n) for n in range(_EPISODES)]
        episodes: list[Episode] = []

        async def run(attempt: Attempt) -> None:
            episodes.append(await runtime.run(attempt))

        await for_each(attempts, run, _EPISODES)
        if failed := [episode for episode in episodes if not episode.grade]:
            raise UserError(f"an episode failed: {failed[0].failures[-1]}")
        samples = [s for episode in episodes for s in Scored(episode, 0, 0).samples(0.0, 0)]
        batch = Batch(samples, 1, 0.0, config.policy.sampling_temperature)
        gap = (await asyncio.to_thread(runtime.learner.update, batch))["gap"]
    finally:
        await runtime.close()
    if gap is None:
        raise UserError("no token came from the weights that were just published")
    return gap
