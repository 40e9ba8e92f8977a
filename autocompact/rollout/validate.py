"""Finds the tasks whose reward can be trusted, in the sandbox that will train on them."""

import os
from collections.abc import Callable, Sequence
from functools import partial

from msgspec import Struct
from tqdm import tqdm

from autocompact.config import EVALUATION, Mode, RolloutConfig
from autocompact.environments.sandboxes import Sandboxes
from autocompact.errors import BrokenTask, InfrastructureError, UserError
from autocompact.grading.grader import Grading
from autocompact.grading.hidden_tests import LogReader
from autocompact.grading.verdict import Results, parse
from autocompact.rollout.prepare import available
from autocompact.tasks.task import Task
from autocompact.tools.built_in import bash
from autocompact.utils.cache import cache_folder
from autocompact.utils.concurrency import for_each, retried
from autocompact.utils.hashing import digest
from autocompact.utils.stopping import run_loop


class Validity(Struct):
    """Says whether a task is kept for use, and if it is not, why."""

    instance_id: str
    kept: bool
    reason: str | None = None


def validate_all(
    config: RolloutConfig,
    sandboxes: Sandboxes,
    tasks: Sequence[Task],
    report: Callable[[Validity], None],
    show_log: LogReader | None = None,
    mode: Mode = EVALUATION,
) -> None:
    """Check that each task's gold patch scores 1 and the empty patch 0, and report each result.

    A task that was kept is remembered on this machine. One that was dropped is checked again.
    """

    def drop(name: str, cause: str) -> None:
        report(Validity(name, False, cause))

    ready = available(sandboxes, tasks, config.images.parallel, drop)
    grader = Grading(config, sandboxes, show_log=show_log, mode=mode)

    async def validate(task: Task) -> None:
        key = digest(await grader.key(task), config.tasks.validation_repeats)
        mark, fault = cache_folder("valid") / key, None
        try:
            if show_log or not mark.exists():
                check = partial(_fault, config, sandboxes, grader, task)
                fault = await retried(check, config.retries)
        except BrokenTask as error:
            fault = str(error)
        except InfrastructureError as error:  # It says nothing of the task, so nothing is dropped.
            raise UserError(f"{task.id} could not be validated: {error}") from error
        if not fault:
            mark.touch()
        report(Validity(task.id, not fault, fault))
        bar.update()

    with tqdm(desc="validating", total=len(ready), unit="task", delay=1) as bar:
        at_once = min(config.concurrency, len(os.sched_getaffinity(0)))
        run_loop(for_each(ready, validate, at_once))


async def _fault(
    config: RolloutConfig, sandboxes: Sandboxes, grader: Grading, task: Task
) -> str | None:
    """Return why the task's reward cannot be trusted, or None if it can."""
    if not task.gold_patch.strip():
        return "it has no gold `patch`"
    for repeat in range(config.tasks.validation_repeats):
        flaky = f"flaky: in run {repeat + 1}, " if repeat else ""
        if not (gold := await grader.grade(task, task.gold_patch.encode())).resolved:
            return f"{flaky}the gold patch scores 0: {gold.reason}"
        if (await grader.grade(task, b"")).resolved:
            return f"{flaky}the empty patch scores 1"
    if task.answers or config.grader:
        return None
    async with sandboxes.open(task) as workspace:
        for patch in filter(str.strip, (task.test_patch, task.gold_patch)):
            await workspace.apply(patch.encode())
        output = await bash(workspace.sandbox, config.limits.test_seconds, task.test_command)
    results = Results(parse(task, output))
    # A quiet test runner's log names no test. That is no fault, as grading records the results
    # from inside the test process (`grading/witness.py`).
    is_quiet = not results.statuses and "[exit code" not in output[-20:]
    if not (is_quiet or any(map(results.passed, (*task.fail_to_pass, *task.pass_to_pass)))):
        return f"no required test passes through the agent's bash tool: {output[-300:]}"
    return None
