"""Measures when an agent compacts, what its summaries hold, and what work it then repeats."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from autocompact.episode import (
    Episode,
    Exchange,
    Message,
    Rewrite,
    Step,
    Trigger,
    patches_after,
    split_turns,
)
from autocompact.tasks.patches import split_patch

Phase = Literal["locating", "editing", "testing"]

_NEAR_THE_LIMIT = 0.9
_COMMAND = r"(?:^|[;&|(\n]) {0,16}(?:\w{1,40}=\S{0,200} |timeout \S{1,9} ){0,9}(?:\S{0,200}/)?"
_TESTS = r"py\.?test|tox|nox|runtests\.py|bin/test|(?:make|npm|yarn|go|cargo|manage\.py) test"
_RUNS_TESTS = re.compile(
    rf"{_COMMAND}(?:python[\d.]* (?:-m |\S{{0,200}}/)?)?(?:{_TESTS}|unittest)\b"
)
_RUNS_CODE = re.compile(rf"{_COMMAND}(?:{_TESTS}|python[\d.]*)\b")
_FILE_NAME = re.compile(r"\w\w\.[a-z]{1,4}\b")
_NEXT_ACTION = re.compile(
    r"\b(?:next|then|todo|to do|remain\w*|left to|still (?:need|must|to)\w*|need to|will|plan)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Firing:
    """One compaction: its cause, its size, its place in the task, and what its summary holds."""

    trigger: Trigger
    tokens_before: int
    tokens_after: int
    near_limit: bool
    phase: Phase
    # These two are keyword checks of the summary, and None if there is no summary.
    keeps_state: bool | None  # Whether it names the edited files.
    names_next: bool | None  # Whether it names a next action.


@dataclass(frozen=True)
class Moment:
    """How far the agent has come with its task after some model call."""

    phase: Phase
    edited: tuple[str, ...]  # The files that were there before, and have been changed.
    edits: int  # The number of steps so far that changed them.


def moments(exchanges: Sequence[Exchange]) -> list[Moment]:
    """Return the agent's progress after 0, 1, 2, ... model calls.

    The phase is "locating" until the first edit, "editing" after each edit, and "testing" once code
    has run since. A new file is no edit: it is taken for scratch work, such as a reproduction.
    """
    found, changes = [Moment("locating", (), 0)], list[bytes]()
    for exchange, patch in zip(exchanges, patches_after(exchanges), strict=True):
        now, step = found[-1], exchange.result
        if isinstance(step, Step) and step.changed_files:
            edited = [change for change in split_patch(patch) if change.old]
            if changes != (changes := [change.text for change in edited]):
                now = Moment("editing", tuple(change.path for change in edited), now.edits + 1)
        # In a step that edits, a Python command is more likely the edit than its check.
        check = _RUNS_CODE if now is found[-1] else _RUNS_TESTS
        if now.phase == "editing" and any(map(check.search, _commands(exchange))):
            now = Moment("testing", now.edited, now.edits)
        found.append(now)
    return found


def _commands(exchange: Exchange) -> list[str]:
    """Return the shell commands that an exchange ran."""
    if not isinstance(exchange.result, Step) or exchange.result.invalid:
        return []
    return [call.arguments["command"] for call in exchange.reply.calls if call.name == "bash"]


def firings(episode: Episode, course: Sequence[Moment]) -> Iterator[Firing]:
    """Yield a `Firing` for each compaction. `course` is the episode's `moments`."""
    for rewrite in episode.rewrites:
        done, moment = rewrite.compaction, course[rewrite.calls]
        text = _summary(rewrite)
        yield Firing(
            done.trigger,
            done.tokens_before,
            done.tokens_after,
            bool(done.limit and done.tokens_before >= _NEAR_THE_LIMIT * done.limit),
            moment.phase,
            None if text is None else _keeps_state(text, moment.edited),
            None if text is None else bool(_NEXT_ACTION.search(text)),
        )


def _summary(rewrite: Rewrite) -> str | None:
    """Return the policy's summary, or else a compressor's, or None if there is neither."""
    if rewrite.summary:
        return rewrite.summary.content
    notes = (m for m in rewrite.after if (m.role, m.author) == ("user", "compressor"))
    return next((note.content for note in notes if note not in rewrite.before), None)


def _keeps_state(summary: str, edited: Sequence[str]) -> bool:
    """Return whether a summary names every edited file or, before any edit, some file."""
    if not edited:
        return bool(_FILE_NAME.search(summary))
    return all(path.rpartition("/")[2] in summary for path in edited)


def repeated_work(episode: Episode, course: Sequence[Moment]) -> tuple[int, int]:
    """Count the commands after the first compaction, and return the repeats and the total.

    A command is a repeat if it ran before, a compaction dropped that turn, and no edit came
    between.
    """
    if not episode.rewrites:
        return 0, 0
    rewrites = {rewrite.calls: rewrite for rewrite in episode.rewrites}
    ran: dict[str, Message] = {}
    lost: set[Message] = set()
    repeats = total = 0
    for number, exchange in enumerate(episode.exchanges):
        if number in rewrites:
            lost |= _dropped_replies(rewrites[number])
        for command in map(str.strip, _commands(exchange)):
            total += number >= episode.rewrites[0].calls
            repeats += ran.get(command) in lost
            ran[command] = exchange.reply
        if course[number + 1].edits != course[number].edits:
            ran.clear()
    return repeats, total


def _dropped_replies(rewrite: Rewrite) -> set[Message]:
    """Return the replies whose tool results the compaction dropped or shortened."""
    gone = {
        message for message in set(rewrite.before) - set(rewrite.after) if message.role == "tool"
    }
    return {turn[0] for turn in split_turns(rewrite.before)[1] if not gone.isdisjoint(turn)}
