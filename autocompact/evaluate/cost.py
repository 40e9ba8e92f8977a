"""What an episode's model calls cost."""

from collections.abc import Iterator

from autocompact.config import PricesConfig
from autocompact.episode import Episode, Usage


def modelled_usage(episode: Episode) -> Iterator[Usage]:
    """With a cache that never evicts and serves this episode alone, so that load has no say.

    A call hits the previous call's prompt and reply, or else that prompt, or else the opening.
    """
    known: list[tuple[list[object], int]] = []
    for exchange in episode.exchanges:
        call, usage = exchange.call, exchange.call.usage
        context: list[object] = [*episode.resolve(call.context)]
        hits = [tokens for prefix, tokens in known if context[: len(prefix)] == prefix]
        yield Usage(usage.input, usage.output, min(usage.input, max(hits, default=0)))
        asked = context, usage.input
        answered = [*context, episode.messages[call.reply]], usage.input + usage.output
        known = [known[0] if known else asked, asked, answered]


def price(usage: Usage, prices: PricesConfig) -> float:
    cached = usage.cached or 0
    rate = prices.input / 5 if prices.cached is None else prices.cached
    return (
        (usage.input - cached) * prices.input + cached * rate + usage.output * prices.output
    ) / 1e6


def cost_usd(episode: Episode, prices: PricesConfig) -> float:
    return sum(price(usage, prices) for usage in modelled_usage(episode))


def billed_usd(episode: Episode, prices: PricesConfig) -> float | None:
    """By the endpoint's own counts. None where it reports no cache hits."""
    usages = [exchange.call.usage for exchange in episode.exchanges]
    if all(usage.cached is None for usage in usages):
        return None
    return sum(price(usage, prices) for usage in usages)
