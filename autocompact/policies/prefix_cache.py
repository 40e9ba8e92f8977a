"""Each episode's attention keys and values, kept between its turns."""

import torch

type States = torch.Tensor  # Layers x (keys, values) x heads x tokens x depth.


class PrefixCache:
    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._tokens = 0
        self._entries: dict[str, tuple[list[int], States]] = {}  # Least recently used first.

    def find(self, session: str, ids: list[int]) -> States | None:
        """The states of the longest known beginning of `ids`."""
        if session not in self._entries:
            return None
        known, states = self._entries[session]
        shared = min(len(known), len(ids))
        if known[:shared] != ids[:shared]:
            shared = next(index for index in range(shared) if known[index] != ids[index])
        return states[..., :shared, :] if shared else None

    def put(self, session: str, ids: list[int], states: States) -> None:
        self._drop(session)
        while self._entries and self._tokens + len(ids) > self._max_tokens:
            self._drop(next(iter(self._entries)))
        self._entries[session] = ids, states
        self._tokens += len(ids)

    def clear(self) -> None:
        self._entries.clear()
        self._tokens = 0

    def _drop(self, session: str) -> None:
        if entry := self._entries.pop(session, None):
            self._tokens -= len(entry[0])
