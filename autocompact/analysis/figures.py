"""One episode's figures, which are small enough to keep for a whole run."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from autocompact.analysis.behaviour import Firing, firings, moments, repeated_work
from autocompact.analysis.budgets import stops
from autocompact.analysis.harness import Rescored
from autocompact.config import ConversationConfig, PricesConfig
from autocompact.episode import Episode, Outcome, ProbeVerdict, Usage
from autocompact.records.cost import Meter


@dataclass(frozen=True, slots=True)
class AtBudget:
    submitted: bool  # Within the budget, and solved.
    work_tree: bool | None  # Solved by the files at the stop. None: not graded.
    cost_usd: float


@dataclass(frozen=True, slots=True)
class Figures:
    id: str
    task: str
    member: int
    outcome: Outcome
    failed: bool  # An episode without a grade either stands at a failure, or has not ended.
    official: bool
    timed_out: bool  # Its tests did.
    reason: str
    steps: int
    malformed: int
    seconds: float
    corrections: int
    peak_tokens: int
    dependency: float
    usage: Usage  # Summed, with the modelled cache's hits.
    endpoint_cached: int | None
    cost_usd: float
    billed_usd: float | None
    budgets: dict[float, AtBudget]
    firings: list[Firing]
    verdicts: list[ProbeVerdict]
    scores: dict[str, float]
    repeated_commands: int
    later_commands: int  # All those after the first compaction.


def measure(episode: Episode, config: ConversationConfig, budgets: Sequence[float] = ()) -> Figures:
    meter, course = Meter(episode, config), moments(episode.exchanges)
    usages = meter.usages
    own = [e.call.usage for e in episode.exchanges if e.call.purpose != "compress"]  # The policy's.
    reported = [e.call.usage.cached for e in episode.exchanges if e.call.usage.cached is not None]
    at_budget = {}
    for budget, stop in zip(budgets, stops(episode, meter.spent, budgets), strict=True):
        solved = (stop.verdict.official if stop.verdict else None) if episode.grade else False
        at_budget[budget] = AtBudget(stop.submitted and bool(solved), solved, stop.cost_usd)
    repeated, later = repeated_work(episode, course)
    return Figures(
        id=episode.start.id,
        task=episode.start.task,
        member=episode.start.member,
        outcome=episode.outcome,
        failed=not episode.grade and bool(episode.failure),
        official=bool(episode.grade and episode.grade.official),
        timed_out=bool(episode.grade and episode.grade.timed_out),
        reason=episode.reason or "unfinished",
        steps=episode.steps,
        malformed=episode.malformed,
        seconds=episode.seconds,
        corrections=sum(exchange.reply.author == "judge" for exchange in episode.exchanges),
        peak_tokens=max((usage.input + usage.output for usage in own), default=0),
        dependency=sum((usage.input + 2 * usage.output) * usage.output / 2 for usage in own),
        usage=Usage(
            sum(usage.input for usage in usages),
            sum(usage.output for usage in usages),
            sum(usage.cached or 0 for usage in usages),
        ),
        endpoint_cached=sum(reported) if reported else None,
        cost_usd=meter.total(),
        billed_usd=meter.billed(),
        budgets=at_budget,
        firings=list(firings(episode, course)),
        verdicts=[exchange.verdict for exchange in episode.exchanges if exchange.verdict],
        scores=episode.grade.scores if episode.grade else {},
        repeated_commands=repeated,
        later_commands=later,
    )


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
