"""Reduces each episode to its figures, which are small enough to keep for a whole run."""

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
    """An episode's outcome if a budget had stopped it."""

    submitted: bool  # Whether it submitted a solution within the budget.
    work_tree: bool | None  # Whether its files at the stop solve the task, or None if ungraded.
    cost_usd: float


@dataclass(frozen=True, slots=True)
class Figures:
    """The numbers and outcomes of one episode that a summary or a report needs."""

    id: str
    task: str
    member: int
    outcome: Outcome
    failed: bool  # Whether it has no grade because of an infrastructure error.
    official: bool
    timed_out: bool  # Whether its tests timed out.
    reason: str
    steps: int
    malformed: int
    seconds: float
    corrections: int
    peak_tokens: int
    dependency: float  # ACON's measure: the sum of (input + 2 * output) * output / 2 over calls.
    usage: Usage  # The tokens of all calls, with the hits that our model of the cache gives.
    endpoint_cached: int | None  # The cached tokens that the endpoint reported, if it did.
    cost_usd: float
    billed_usd: float | None
    budgets: dict[float, AtBudget]
    firings: list[Firing]
    verdicts: list[ProbeVerdict]
    scores: dict[str, float]
    repeated_commands: int  # The commands that repeat one which a compaction dropped.
    later_commands: int  # All commands after the first compaction.


def measure(episode: Episode, config: ConversationConfig, budgets: Sequence[float] = ()) -> Figures:
    """Return an episode's figures, with its outcome under each of the budgets."""
    meter, course = Meter(episode, config), moments(episode.exchanges)
    usages = meter.usages
    by_policy = [e.call.usage for e in episode.exchanges if e.call.purpose != "compress"]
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
        peak_tokens=max((usage.input + usage.output for usage in by_policy), default=0),
        dependency=sum((usage.input + 2 * usage.output) * usage.output / 2 for usage in by_policy),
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
    """The figures of all episodes of one arm, which is one configuration in a run."""

    episodes: list[Figures]
    planned: dict[str, int]  # The number of episodes for each task, whether or not they have run.
    prices: PricesConfig
    budgets: list[float]
    gold_fails: list[str] | None = None  # Tasks that the gold patch fails, if any was graded.
    rescored: list[Rescored] | None = None  # The official harness's report on each repeat.
    empty_passes: list[str] | None = None  # Tasks whose tests pass before any change.

    @property
    def graded(self) -> list[Figures]:
        """The episodes that have a grade."""
        return [episode for episode in self.episodes if episode.outcome != "error"]

    @cached_property
    def whole_tasks(self) -> set[str]:
        """The tasks of which every planned episode has its grade."""
        counts = Counter(episode.task for episode in self.graded)
        return {task for task, count in self.planned.items() if counts[task] == count}

    def shares(self, succeeded: Measure) -> dict[str, float]:
        """Return, for each task, the share of its planned episodes that succeeded.

        An error, or an episode that has not run, counts as a failure.
        """
        won = Counter(episode.task for episode in self.episodes if succeeded(episode))
        return {task: won[task] / count for task, count in self.planned.items()}

    def means(self, value: Callable[[Figures], float]) -> dict[str, float]:
        """Return the mean value over each task's graded episodes, for the tasks that have any."""
        values: dict[str, list[float]] = {}
        for episode in self.graded:
            values.setdefault(episode.task, []).append(value(episode))
        return {task: sum(found) / len(found) for task, found in values.items()}

    def solved(self, budget: float | None = None, reading: str = "work_tree") -> dict[str, float]:
        """Return each task's solve rate by the official verdict, under a budget if one is given.

        `reading` names the field of `AtBudget` that counts as solved.
        """
        if budget is None:
            return self.shares(lambda episode: episode.official)
        return self.shares(lambda episode: getattr(episode.budgets[budget], reading))
