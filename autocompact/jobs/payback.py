"""`autocompact payback`: after how many further calls a compaction has paid for itself."""

import math
from collections.abc import Sequence

from autocompact.config import PricesConfig
from autocompact.errors import UserError
from autocompact.jobs.recipe import load_prices
from autocompact.records.cost import payback_calls

# The cases that SelfCompact (arXiv 2606.23525) prices.
_PRESETS = ("glm-4.7-flash", "mimo-v2-flash", "minimax-m2.5")
_LENGTHS = ((20_000, 2_000), (40_000, 2_000), (80_000, 1_000), (4_000, 2_000))


def payback_table(
    overrides: Sequence[str], length: int | None, summary: int | None, kept: int, verdict: int
) -> list[list[str]]:
    """Return a table of the calls needed to pay back, for each set of prices and lengths.

    `verdict` is the length of the reply to a probe, which asks the model whether to compact. With 0
    there is no probe.
    """
    if (length is None) != (summary is None):
        raise UserError("give both --length and --summary, or neither")
    if not all(0 <= tokens <= 10**9 for tokens in (length or 0, summary or 0, kept, verdict)):
        raise UserError("a length must lie between 0 and a billion tokens")
    lengths = _LENGTHS if length is None or summary is None else [(length, summary)]
    given = [overrides] if overrides else [[f"prices.preset={name}"] for name in _PRESETS]
    rows = [["prices", *(f"{before:,} to {after:,} tokens" for before, after in lengths)]]
    for prices in map(load_prices, given):
        calls = [payback_calls(prices, *pair, kept, verdict or None) for pair in lengths]
        rows.append([_name(prices), *("never" if math.isinf(n) else f"{n:.1f}" for n in calls)])
    return rows


def _name(prices: PricesConfig) -> str:
    if not prices.are_set:
        raise UserError("all prices are 0: set prices.preset, or prices.input and prices.output")
    return prices.preset or f"cached {prices.cached_rate:g}, output {prices.output:g}"
