"""Evaluation during GRPO, on tasks of the training source that are never trained on."""

from collections.abc import Sequence
from statistics import fmean

from autocompact.config import Config
from autocompact.episode import Episode
from autocompact.hashing import derive_seed
from autocompact.runner.runner import Attempt, for_each
from autocompact.tasks.task import Task
from autocompact.train.checkpoints import Metrics
from autocompact.train.runtime import Runtime

ARM_PREFIX = "eval-"


async def evaluate(config: Config, runtime: Runtime, tasks: Sequence[Task], step: int) -> Metrics:
    """The learner waits, so that every token is of these weights."""
    episodes: list[Episode] = []

    async def run(task: Task) -> None:
        seed = derive_seed(config.seed, task.id, 0)
        episodes.append(
            await runtime.run(Attempt(f"{ARM_PREFIX}{step:06d}", task.id, task, 0, seed))
        )

    await for_each(tasks, run, len(tasks))
    graded = [episode for episode in episodes if episode.grade]
    return {
        "eval_solved": fmean(e.reward or 0 for e in graded) if graded else None,
        "eval_compacted": fmean(e.compacted for e in graded) if graded else None,
        "eval_errors": len(episodes) - len(graded),
    }
