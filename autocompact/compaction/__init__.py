"""The compaction strategies, by their names in `context.strategy`."""

from autocompact.compaction.base import Strategy
from autocompact.compaction.keep_last import KeepLast
from autocompact.compaction.summary_ignored import SummaryIgnored

STRATEGIES = {
    "none": Strategy(),
    "threshold": Strategy(always_forces=True),
    "keep_last": KeepLast(),
    "learned": Strategy(offers_tool=True),
    "summary_ignored": SummaryIgnored(offers_tool=True),
}
