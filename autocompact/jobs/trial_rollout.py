"""The doctor's last check: GRPO's own parts, from the weight sync to one update of no size."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from autocompact.config import Config
from autocompact.episode import Episode
from autocompact.errors import UserError
from autocompact.jobs.training import start_runtime
from autocompact.runner.runner import Attempt, for_each
from autocompact.tasks.task import Task
from autocompact.train.batch import Batch
from autocompact.train.runtime import Runtime
from autocompact.train.weights import unweighted_rows

_EPISODES = 8  # So that several replicas take part.


def trial_rollout(config: Config, tasks: Sequence[Task]) -> str:
    config = replace(config, limits=replace(config.limits, steps=2))
    gap = asyncio.run(_gap(config, tasks[0], start_runtime(config, tasks)))
    text = f"the sampler's and the learner's log-probabilities differ by {gap:.2g}"
    if not gap <= config.grpo.max_gap:
        raise UserError(f"{text}, above grpo.max_gap={config.grpo.max_gap:g}")
    return text


async def _gap(config: Config, task: Task, runtime: Runtime) -> float:
    try:
        await runtime.publish(0)
        attempts = [Attempt("trial", task.id, task, n, n) for n in range(_EPISODES)]
        episodes: list[Episode] = []

        async def run(attempt: Attempt) -> None:
            episodes.append(await runtime.run(attempt))

        await for_each(attempts, run, _EPISODES)
        if failed := [episode for episode in episodes if not episode.grade]:
            raise UserError(f"an episode failed: {failed[0].failures[-1]}")
        rows = [row for episode in episodes for row in unweighted_rows(episode, 0)]
        batch = Batch(rows, 1, 0.0, config.policy.sampling_temperature)
        gap = (await asyncio.to_thread(runtime.learner.update, batch))["gap"]
    finally:
        await runtime.close()
    if gap is None:
        raise UserError("no token came from the weights that were just published")
    return gap
