"""What an episode's model calls cost, under a prefix cache that server load cannot shape."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache

from autocompact.config import PricesConfig
from autocompact.episode import Episode, Message, Usage


def price(usage: Usage, prices: PricesConfig) -> float:
    cached = usage.cached or 0
    fresh = usage.input - cached
    return (fresh * prices.input + cached * prices.cached_rate + usage.output * prices.output) / 1e6


@dataclass(slots=True)
class _Prefix:
    tokens: int | None = None  # Known where a request or a reply ended.
    longer: dict[Hashable, "_Prefix"] = field(default_factory=dict)


class ModelledCache:
    """Serves one episode, and never evicts. A call hits the messages that an earlier one began
    with, its reply included."""

    def __init__(self) -> None:
        self._latest: list[Message] = []
        self._path = [_Prefix(0)]  # One for each beginning of `_latest`.
        self._key = cache(lambda message: (message.role, message.content, str(message.calls)))

    def serve(self, context: list[Message], reply: Message, usage: Usage) -> Usage:
        path = self._path
        if context[: len(self._latest)] != self._latest:
            del path[1:]
        for message in context[len(path) - 1 :]:
            if not (known := path[-1].longer.get(self._key(message))):
                break
            path.append(known)
        cached = self._hit(context, usage.input)
        self._latest = [*context, reply]
        for message in self._latest[len(path) - 1 :]:
            path.append(path[-1].longer.setdefault(self._key(message), _Prefix()))
        path[-2].tokens, path[-1].tokens = usage.input, usage.input + usage.output
        return Usage(usage.input, usage.output, cached)

    def _hit(self, context: Sequence[Message], tokens: int) -> int:
        """Past the last counted point, messages share the tokens by the length of their text."""
        shared = counted = len(self._path) - 1
        while (known := self._path[counted].tokens) is None:
            counted -= 1
        if counted == shared or known >= tokens:
            return min(known, tokens)
        sizes = [sum(map(len, self._key(message))) for message in context[counted:]]
        return known + (tokens - known) * sum(sizes[: shared - counted]) // sum(sizes)


class Meter:
    """Follows an episode, which may still be growing."""

    def __init__(self, episode: Episode, prices: PricesConfig) -> None:
        self._episode, self._prices, self._cache = episode, prices, ModelledCache()
        self.usages: list[Usage] = []  # Of each call, with the modelled hits.
        self.spent = [0.0]  # USD after 0, 1, 2, ... calls.
        self.total()

    def total(self) -> float:
        episode = self._episode
        for call in (exchange.call for exchange in episode.exchanges[len(self.usages) :]):
            context, reply = episode.resolve(call.context), episode.messages[call.reply]
            self.usages.append(self._cache.serve(context, reply, call.usage))
            self.spent.append(self.spent[-1] + price(self.usages[-1], self._prices))
        return self.spent[-1]

    def billed(self) -> float | None:
        """By the endpoint's own counts. None where it reports no cache hits."""
        usages = [exchange.call.usage for exchange in self._episode.exchanges]
        if all(usage.cached is None for usage in usages):
            return None
        return sum(price(usage, self._prices) for usage in usages)
