"""Where a budget would have stopped an episode. The agent never learns its budget, so an episode
under a smaller one is a beginning of the whole."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from autocompact.config import Config
from autocompact.episode import Episode, Grade, Interim, Step


@dataclass(frozen=True)
class BudgetStop:
    calls: int  # Those that were acted on.
    patch: bytes
    submitted: bool
    cost_usd: float  # The call that passes the budget is paid for too.
    verdict: Grade | Interim | None  # None until the patch is graded.


def budgets_of(config: Config, arm: Config) -> list[float]:
    """What lies past an arm's own `limits.usd` was never run."""
    if config.job != "evaluate" or not arm.prices.are_set:
        return []
    return sorted({usd for usd in config.evaluation.budgets if usd <= (arm.limits.usd or usd)})


def stops(episode: Episode, spent: Sequence[float], budgets: Sequence[float]) -> list[BudgetStop]:
    """`spent` is the cost after 0, 1, 2, ... calls."""
    patches = [b""]
    for result in (exchange.result for exchange in episode.exchanges):
        changed = result.patch if isinstance(result, Step) else None
        patches.append(patches[-1] if changed is None else changed)
    verdicts: dict[bytes, Grade | Interim | None] = {b"": Grade(False)}
    verdicts |= {patches[calls]: interim for calls, interim in episode.interims.items()}
    verdicts[episode.patch] = episode.grade
    found, made = [], len(episode.exchanges)
    for budget in budgets:
        calls = bisect_right(spent, budget) - 1
        submitted, patch = calls == made and episode.reason == "submitted", patches[calls]
        paid = spent[min(calls + 1, made)]
        found.append(BudgetStop(calls, patch, submitted, paid, verdicts.get(patch)))
    return found
