"""Makes forks: episodes that start as a copy of another episode's beginning, and then run on."""

from collections.abc import Iterator, Sequence
from itertools import cycle

from msgspec.structs import replace

from autocompact.episode import (
    ASIDES,
    Call,
    Entry,
    Episode,
    Failure,
    Fork,
    Message,
    Start,
    Step,
)
from autocompact.errors import UserError


def fork_entries(parent: Episode, start: Start, calls: int, compact: bool = False) -> list[Entry]:
    """Return the entries that follow `start` in a fork of `parent`.

    They copy the parent as it stood when `calls` of its model calls had been acted on. The
    strategy's own calls since the last step are left out, because the fork consults its strategy
    again.
    """
    if not 0 <= calls <= len(parent.exchanges):
        turns = len(parent.exchanges) + 1
        raise UserError(f"{parent.start.id} can be continued from turn 1 to {turns}")
    while calls and parent.exchanges[calls - 1].call.purpose in ASIDES:
        calls -= 1
    end = 0
    if calls:
        last = parent.exchanges[calls - 1]
        if last.result is None or (parent.reason == "submitted" and last is parent.exchanges[-1]):
            raise UserError(f"{parent.start.id} has no turn {calls + 1}, and nothing leads to one")
        end = 1 + next(n for n, entry in enumerate(parent.entries) if entry is last.result)
    kept: Sequence[Entry] = [e for e in parent.entries[:end] if not isinstance(e, Failure | Fork)]
    if start.vocabulary != parent.start.vocabulary:
        kept = [*_as_text(kept)]
    return [*kept, Fork(parent.start.id, calls, compact)]


def choices(episode: Episode) -> Iterator[tuple[int, int]]:
    """Yield each point at which the agent could have compacted after a step, but acted.

    A point is given as the numbers of model calls and of steps before it.
    """
    steps, stepped = 0, False
    for calls, exchange in enumerate(episode.exchanges):
        if exchange.call.purpose in ASIDES:
            continue
        if stepped and exchange.call.purpose == "action":
            yield calls, steps
        stepped = isinstance(exchange.result, Step) and not exchange.result.free
        steps += stepped


def _as_text(entries: Sequence[Entry]) -> Iterator[Entry]:
    """Yield the entries without their token ids, for a policy with another vocabulary.

    Each tool call gets an id, which a chat API needs.
    """
    names: Iterator[str] = iter(())
    for number, entry in enumerate(entries):
        if isinstance(entry, Call):
            entry = replace(entry, prompt_ids=None, extends=False)
        elif isinstance(entry, Message) and entry.role == "tool":
            entry = replace(entry, call_id=entry.call_id or next(names, ""))
        elif isinstance(entry, Message):
            calls = [replace(c, id=c.id or f"call_{number}_{n}") for n, c in enumerate(entry.calls)]
            names = cycle([call.id for call in calls]) if calls else names
            entry = replace(entry, calls=tuple(calls), ids=None, logprobs=None, versions=None)
        yield entry
