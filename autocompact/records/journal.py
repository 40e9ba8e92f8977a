"""An episode's journal on disk: one line of JSON per transaction, so that a kill splits none."""

import re
from collections.abc import Sequence
from compression.zstd import ZstdError
from contextlib import suppress
from functools import reduce
from mmap import ACCESS_READ, mmap
from operator import or_
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec import Raw

from autocompact.episode import (
    FORMAT_VERSION,
    Call,
    Entry,
    Episode,
    Grade,
    Interim,
    Message,
    Spans,
    Start,
    begins_with,
)
from autocompact.errors import UserError
from autocompact.models.formats.reasoning import split_reasoning
from autocompact.utils.files import append_line, drop_cut_line, whole_lines


class _SkimmedMessage(Message, tag="message", frozen=True, eq=False):
    logprobs: Raw = None  # type: ignore[assignment]
    versions: Raw = None  # type: ignore[assignment]


class _SkimmedCall(Call, tag="call", frozen=True):
    prompt_ids: Raw = None  # type: ignore[assignment]


_SKIMMED = {Message: _SkimmedMessage, Call: _SkimmedCall}
_Skimmed: Any = reduce(or_, (_SKIMMED.get(kind, kind) for kind in get_args(Entry)))
_decode, _skim = (msgspec.json.Decoder(list[kind]).decode for kind in (Entry, _Skimmed))  # type: ignore[valid-type]


def read_episode(path: Path, skim: bool = False) -> Episode | None:
    """None if the episode never began. A last line that a kill cut short is left out.

    `skim` leaves undecoded what only training needs, which is most of a journal.
    """
    lines, decode = whole_lines(path), _skim if skim else _decode
    if not lines:
        return None
    try:
        version = msgspec.json.decode(lines[0])[0]["format"]
        if version != FORMAT_VERSION:
            raise UserError(f"{path} has format {version}: upgrade autocompact to read it")
        start, *entries = [_migrated(entry) for line in lines for entry in decode(line)]
        assert isinstance(start, Start)
        return Episode(start, entries)
    except (msgspec.DecodeError, LookupError, TypeError, ZstdError) as error:
        raise UserError(f"the journal {path} is damaged: {error}") from error


def _migrated(entry: Entry) -> Entry:
    """Release 0.1 stored reasoning at the start of a reply's text, and a timeout only in words."""
    if isinstance(entry, Grade) and not entry.grader:
        limit = re.fullmatch(r"Twice, the tests were .* over (\S+) seconds\.", entry.output)
        return msgspec.structs.replace(entry, timed_out=float(limit[1])) if limit else entry
    if isinstance(entry, Message) and entry.role == "assistant" and not entry.reasoning:
        reasoning, answer = split_reasoning(entry.content)
        if answer != entry.content:
            return msgspec.structs.replace(entry, content=answer, reasoning=reasoning)
    return entry


def read_grade(path: Path) -> Grade | None:
    """From the journal's end alone: only interim grades can follow it."""
    if not path.exists() or not path.stat().st_size:
        return None
    with path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as content:
        end = content.rfind(b"\n")
        with suppress(msgspec.DecodeError, IndexError):  # Reading it whole will name the fault.
            while end > 0:
                start = content.rfind(b"\n", 0, end)
                if not isinstance(last := _migrated(_skim(content[start + 1 : end])[-1]), Interim):
                    return last if isinstance(last, Grade) else None
                end = start
    return None


class Journal:
    """Appends to an episode. What was added reaches the disk together, at `commit`."""

    def __init__(self, path: Path, start: Start, stored: Episode | None = None) -> None:
        """`stored` spares reading the file again."""
        stored = stored or read_episode(path)
        self.episode = stored or Episode(start)
        self._path = path
        self._uncommitted: list[Entry] = [] if stored else [start]
        self._referred: tuple[list[Message], Spans] = [], []  # The latest, which the next extends.
        path.parent.mkdir(parents=True, exist_ok=True)
        drop_cut_line(path)

    def start_again(self, aside: Path) -> None:
        """Move the file there, and go back to the episode's start or to where it was forked."""
        start, entries, fork = self.episode.start, self.episode.entries, self.episode.fork
        aside.parent.mkdir(exist_ok=True)
        self._path.rename(aside)
        self.episode, self._uncommitted, self._referred = Episode(start), [start], ([], [])
        if fork:
            self.commit(*entries[: entries.index(fork) + 1])

    def add(self, entry: Entry) -> None:
        self.episode.apply(entry)
        self._uncommitted.append(entry)

    def store(self, message: Message) -> int:
        """The message's number, after adding it if it is new."""
        number = self.episode.number(message)
        if number is None:
            self.add(message)
            return len(self.episode.messages) - 1
        return number

    def refer(self, messages: Sequence[Message]) -> Spans:
        known, spans = self._referred if begins_with(messages, self._referred[0]) else ([], [])
        spans = [*spans]
        for number in map(self.store, messages[len(known) :]):
            start = spans.pop()[0] if spans and spans[-1][1] == number else number
            spans.append((start, number + 1))
        self._referred = [*messages], spans
        return spans

    def commit(self, *entries: Entry) -> None:
        for entry in entries:
            self.add(entry)
        append_line(self._path, self._uncommitted)
        self._uncommitted.clear()
