"""Collection and evaluation: every task, for every arm and repeat. They differ by the judge."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from autocompact.agent.loop import Reviewer
from autocompact.config import Config
from autocompact.errors import UserError
from autocompact.evaluate.predictions import write_predictions
from autocompact.hashing import derive_seed
from autocompact.policies.load import load_policy
from autocompact.recipe import Job
from autocompact.runner.admit import admit
from autocompact.runner.folder import record_manifest
from autocompact.runner.identity import identity
from autocompact.runner.runner import Attempt, Runner, for_each
from autocompact.tasks.task import Task

_ERRORS_IN_A_ROW = 32


def run_episodes(job: Job, tasks: Sequence[Task], reviewer: Reviewer | None) -> None:
    run = Path(job.config.out)
    record_manifest(run, job.config, {arm: identity(c, tasks) for arm, c in job.arms.items()})
    tasks = admit(job.config, tasks)
    for arm, config in job.arms.items():
        asyncio.run(_run_arm(arm, config, tasks, reviewer))
    if job.config.job == "evaluate":
        write_predictions(run, list(job.arms))


async def _run_arm(
    arm: str, config: Config, tasks: Sequence[Task], reviewer: Reviewer | None
) -> None:
    # The arm is no part of the seed, so that arms can be compared in pairs.
    attempts = [
        Attempt(arm, task.id, task, repeat, derive_seed(config.seed, task.id, repeat))
        for repeat in range(config.repeats)
        for task in tasks
    ]
    policy = load_policy(config)
    runner = Runner(config, policy, reviewer)
    counts = {"resolved": 0, "unresolved": 0, "error": 0}
    errors_in_a_row = 0

    async def run(attempt: Attempt) -> None:
        nonlocal errors_in_a_row
        episode = await runner.run(attempt)
        counts[episode.outcome] += 1
        bar.set_postfix(counts, refresh=False)
        bar.update()
        errors_in_a_row = errors_in_a_row + 1 if episode.outcome == "error" else 0
        if errors_in_a_row >= min(_ERRORS_IN_A_ROW, len(attempts)):
            raise UserError(f"{errors_in_a_row} episodes in a row failed: {episode.failures[-1]}")

    try:
        with tqdm(desc=arm, total=len(attempts), unit="episode") as bar:
            await for_each(attempts, run, config.concurrency)
    finally:
        await policy.close()
