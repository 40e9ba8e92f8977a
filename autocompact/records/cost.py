"""Computes what an episode's model calls cost.

Cache hits come from a model of an ideal prefix cache, so that a server's load cannot change the
cost.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache

from autocompact.config import ConversationConfig, PricesConfig
from autocompact.episode import Call, Episode, Message, Usage, begins_with


def price(usage: Usage, prices: PricesConfig) -> float:
    """Return the cost of one call's tokens, in USD."""
    cached = usage.cached or 0
    fresh = usage.input - cached
    return (fresh * prices.input + cached * prices.cached_rate + usage.output * prices.output) / 1e6


def payback_calls(
    prices: PricesConfig, length: int, summary: int, kept: int = 0, verdict: int | None = None
) -> float:
    """Return the number of further calls after which a compaction has paid for itself.

    This is SelfCompact's cost model, in which all input has the cached price. The sizes are in
    tokens: `length` of the context, `summary` of the summary, `kept` of what stays beside it, and
    `verdict` of the probe's reply, if there is a probe.
    """
    reads = length if verdict is None else 2 * length
    outlay = reads * prices.cached_rate + (summary + (verdict or 0)) * prices.output
    saving = (length - kept - summary) * prices.cached_rate
    return outlay / saving if saving > 0 else math.inf


@dataclass(slots=True)
class _Prefix:
    """A node in the tree of the message sequences that the cache has seen."""

    tokens: int | None = None  # The prefix's size, known only where a request or a reply ended.
    reasoning: int = 0  # Further tokens of a reply, which count if its reasoning is sent back.
    longer: dict[Hashable, _Prefix] = field(default_factory=dict)


class ModelledCache:
    """An ideal prefix cache for one episode, which never evicts.

    A call hits the leading messages that it shares with any earlier call and that call's reply.
    """

    def __init__(self) -> None:
        self._latest: list[Message] = []
        self._path = [_Prefix(0)]  # One node for each prefix of `_latest`.
        self._key = cache(lambda message: (message.role, message.content, str(message.calls)))

    def serve(self, context: list[Message], reply: Message, usage: Usage) -> Usage:
        """Add a call to the cache, and return its usage with the modelled cache hits."""
        path = self._path
        if not begins_with(context, self._latest):
            del path[1:]
        for message in context[len(path) - 1 :]:
            if not (known := path[-1].longer.get(self._key(message))):
                break
            path.append(known)
        cached = self._hit(context, usage.input)
        self._latest = [*context, reply]
        for message in self._latest[len(path) - 1 :]:
            path.append(path[-1].longer.setdefault(self._key(message), _Prefix()))
        path[-2].tokens, path[-1].tokens = usage.input, usage.input + usage.output - usage.reasoning
        path[-2].reasoning = 0
        path[-1].reasoning = usage.reasoning if reply.reasoning else 0
        return Usage(usage.input, usage.output, cached)

    def _hit(self, context: Sequence[Message], tokens: int) -> int:
        """Return how many of the context's `tokens` hit the cache.

        Token counts are known only where a request or a reply ended. Past the last such point, the
        remaining tokens are divided among the messages by the length of their text.
        """
        shared = counted = len(self._path) - 1
        while (known := self._path[counted].tokens) is None:
            counted -= 1
        if known + (reasoning := self._path[counted].reasoning) <= tokens:
            known += reasoning
        if counted == shared or known >= tokens:
            return min(known, tokens)
        sizes = [sum(map(len, self._key(message))) for message in context[counted:]]
        return known + (tokens - known) * sum(sizes[: shared - counted]) // sum(sizes)


class Meter:
    """Adds up the cost of an episode's model calls. The episode may still be running."""

    def __init__(self, episode: Episode, config: ConversationConfig) -> None:
        self._episode, self._config = episode, config
        self._policy_cache, self._compressor_cache = ModelledCache(), ModelledCache()
        self.usages: list[Usage] = []  # Each call's usage, with the modelled cache hits.
        self.spent = [0.0]  # USD after 0, 1, 2, ... calls.
        self.total()

    def total(self) -> float:
        """Return the modelled cost so far in USD, after pricing any new calls."""
        episode = self._episode
        for call in (exchange.call for exchange in episode.exchanges[len(self.usages) :]):
            context, reply = episode.resolve(call.context), episode.messages[call.reply]
            held = self._compressor_cache if call.purpose == "compress" else self._policy_cache
            self.usages.append(held.serve(context, reply, call.usage))
            self.spent.append(self.spent[-1] + price(self.usages[-1], self._prices(call)))
        return self.spent[-1]

    def billed(self) -> float | None:
        """Return the cost in USD by the server's own cache hits, or None if it reports none."""
        calls = [exchange.call for exchange in self._episode.exchanges]
        if all(call.usage.cached is None for call in calls):
            return None
        return sum(price(call.usage, self._prices(call)) for call in calls)

    def _prices(self, call: Call) -> PricesConfig:
        return self._config.compressor_prices if call.purpose == "compress" else self._config.prices
