"""The compaction strategies. `base` has their interface, and each other file one method."""

from autocompact.compaction.base import ContextTool, State, Strategy, Summarize
from autocompact.compaction.guideline import Guideline
from autocompact.compaction.keep_last import KeepLast
from autocompact.compaction.llmlingua import LlmLingua
from autocompact.compaction.mask_observations import MaskObservations
from autocompact.compaction.retrieval import Retrieval
from autocompact.compaction.rubric import Rubric
from autocompact.compaction.summaries import Held, Interval, Learned, SummaryIgnored, Threshold
from autocompact.errors import UserError
from autocompact.utils import plugins

__all__ = ["STRATEGIES", "ContextTool", "State", "Strategy", "Summarize", "find_strategy"]

STRATEGIES: dict[str, type[Strategy]] = {
    "none": Strategy,
    "threshold": Threshold,
    "interval": Interval,
    "keep_last": KeepLast,
    "mask_observations": MaskObservations,
    "retrieval": Retrieval,
    "llmlingua": LlmLingua,
    "rubric": Rubric,
    "guideline": Guideline,
    "learned": Learned,
    "held": Held,
    "summary_ignored": SummaryIgnored,
}


def find_strategy(name: str) -> type[Strategy]:
    """Return the class that `context.strategy` names."""
    if name in STRATEGIES:
        return STRATEGIES[name]
    if ":" not in name:
        choices = ", ".join(STRATEGIES)
        raise UserError(f"context.strategy cannot be {name!r}: use {choices}, or FILE.py:Class")
    found = plugins.load(name, "context.strategy")
    if not (isinstance(found, type) and issubclass(found, Strategy)):
        raise UserError(
            f"context.strategy: {name} is no subclass of autocompact's Strategy (give the class)"
        )
    return found
