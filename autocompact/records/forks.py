"""A fork: a new journal that begins with another episode's entries, and is then resumed."""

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
    """What follows `start`: the parent as it stood when `calls` of its calls had been acted on.

    A strategy's own calls since the last step are left out, as the fork consults its strategy anew.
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
    """Where the agent acted right after a step, and so could have compacted: the numbers of
    calls and of steps before that."""
    steps, stepped = 0, False
    for calls, exchange in enumerate(episode.exchanges):
        if exchange.call.purpose in ASIDES:
            continue
        if stepped and exchange.call.purpose == "action":
            yield calls, steps
        stepped = isinstance(exchange.result, Step) and not exchange.result.free
        steps += stepped


def _as_text(entries: Sequence[Entry]) -> Iterator[Entry]:
    """For another vocabulary. Calls get names, which a chat API needs."""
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
