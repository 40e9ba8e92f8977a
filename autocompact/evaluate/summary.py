"""A line of figures for each episode, and their means for an arm."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from autocompact.config import PricesConfig
from autocompact.episode import Episode, Outcome
from autocompact.evaluate.cost import billed_usd, cost_usd


@dataclass(frozen=True)
class Figures:
    id: str
    outcome: Outcome
    official: bool
    reason: str
    steps: int
    compactions: int
    corrections: int
    peak_tokens: int
    cost_usd: float
    billed_usd: float | None


def measure(episode: Episode, prices: PricesConfig) -> Figures:
    usages = [exchange.call.usage for exchange in episode.exchanges]
    return Figures(
        id=episode.start.id,
        outcome=episode.outcome,
        official=bool(episode.grade and episode.grade.official),
        reason=episode.reason or "unfinished",
        steps=episode.steps,
        compactions=sum(compaction.accepted for compaction in episode.compactions),
        corrections=sum(exchange.reply.author == "judge" for exchange in episode.exchanges),
        peak_tokens=max((usage.input + usage.output for usage in usages), default=0),
        cost_usd=cost_usd(episode, prices),
        billed_usd=billed_usd(episode, prices),
    )


def summarize(episodes: Sequence[Figures]) -> dict[str, Any]:
    """Errors are counted, and left out of every share and mean."""
    graded = [episode for episode in episodes if episode.outcome != "error"]
    columns: dict[str, list[float]] = {
        "solved": [episode.outcome == "resolved" for episode in graded],
        "solved_official": [episode.official for episode in graded],
        "compacted": [episode.compactions > 0 for episode in graded],
        "cost_usd": [episode.cost_usd for episode in graded],
        "steps": [episode.steps for episode in graded],
        "peak_tokens": [episode.peak_tokens for episode in graded],
        "corrections": [episode.corrections for episode in graded],
    }
    if billed := [episode.billed_usd for episode in graded if episode.billed_usd is not None]:
        columns["billed_usd"] = billed
    return {
        "episodes": len(episodes),
        "errors": len(episodes) - len(graded),
        **{name: fmean(values) if values else None for name, values in columns.items()},
        "endings": dict(Counter(episode.reason for episode in graded).most_common()),
    }
