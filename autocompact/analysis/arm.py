"""One arm's episodes, and the tasks that its rates are over."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from autocompact.analysis.figures import Figures
from autocompact.analysis.harness import Rescored
from autocompact.config import PricesConfig

type Measure = Callable[[Figures], float | None]


@dataclass(frozen=True)
class Arm:
    episodes: list[Figures]
    planned: dict[str, int]  # Episodes for each task, whether or not they have run.
    prices: PricesConfig
    budgets: list[float]
    gold_fails: list[str] | None = None  # None: no gold patch was graded.
    rescored: list[Rescored] | None = None
    empty_passes: list[str] | None = None  # Tasks whose tests pass before any change.

    @property
    def graded(self) -> list[Figures]:
        return [episode for episode in self.episodes if episode.outcome != "error"]

    @cached_property
    def whole_tasks(self) -> set[str]:
        """The tasks of which every planned episode has its grade."""
        counts = Counter(episode.task for episode in self.graded)
        return {task for task, count in self.planned.items() if counts[task] == count}

    def shares(self, succeeded: Measure) -> dict[str, float]:
        """For every task. An error, or an episode that has not run, is no success."""
        won = Counter(episode.task for episode in self.episodes if succeeded(episode))
        return {task: won[task] / count for task, count in self.planned.items()}

    def means(self, value: Callable[[Figures], float]) -> dict[str, float]:
        """For each task that has a graded episode, over those."""
        values: dict[str, list[float]] = {}
        for episode in self.graded:
            values.setdefault(episode.task, []).append(value(episode))
        return {task: sum(found) / len(found) for task, found in values.items()}

    def solved(self, budget: float | None = None, reading: str = "work_tree") -> dict[str, float]:
        if budget is None:
            return self.shares(lambda episode: episode.official)
        return self.shares(lambda episode: getattr(episode.budgets[budget], reading))
