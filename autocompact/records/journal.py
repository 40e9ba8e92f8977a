"""Reads and writes an episode's journal, which is the file of its entries.

Each line of JSON holds the entries of one commit, so a killed process never leaves half a commit.
"""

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
    """Read an episode from its journal, or return None if it never began.

    An incomplete last line is ignored. `skim` skips decoding the fields that only training needs,
    which are most of a journal.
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
    """Convert an entry that release 0.1 wrote to the current form.

    That release stored reasoning at the start of a reply's text, and a timeout only in the grade's
    output.
    """
    if isinstance(entry, Grade) and not entry.grader:
        limit = re.fullmatch(r"Twice, the tests were .* over (\S+) seconds\.", entry.output)
        return msgspec.structs.replace(entry, timed_out=float(limit[1])) if limit else entry
    if isinstance(entry, Message) and entry.role == "assistant" and not entry.reasoning:
        reasoning, answer = split_reasoning(entry.content)
        if answer != entry.content:
            return msgspec.structs.replace(entry, content=answer, reasoning=reasoning)
    return entry


def read_grade(path: Path) -> Grade | None:
    """Return an episode's grade, or None if it has none.

    Only the journal's end is read, since nothing but interim grades can follow the grade.
    """
    if not path.exists() or not path.stat().st_size:
        return None
    with path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as content:
        end = content.rfind(b"\n")
        with suppress(msgspec.DecodeError, IndexError):  # `read_episode` reports any damage.
            while end > 0:
                start = content.rfind(b"\n", 0, end)
                if not isinstance(last := _migrated(_skim(content[start + 1 : end])[-1]), Interim):
                    return last if isinstance(last, Grade) else None
                end = start
    return None


class Journal:
    """Appends entries to an episode and its file. They are written together, at `commit`."""

    def __init__(self, path: Path, start: Start, stored: Episode | None = None) -> None:
        """Open or begin the journal. Pass `stored` if the file has been read already."""
        stored = stored or read_episode(path)
        self.episode = stored or Episode(start)
        self._path = path
        self._uncommitted: list[Entry] = [] if stored else [start]
        # The latest argument and result of `refer`. The next call usually extends them.
        self._referred: tuple[list[Message], Spans] = [], []
        path.parent.mkdir(parents=True, exist_ok=True)
        drop_cut_line(path)

    def start_again(self, aside: Path) -> None:
        """Move the file to `aside`, and reset the episode to its start, or to its fork."""
        start, entries, fork = self.episode.start, self.episode.entries, self.episode.fork
        aside.parent.mkdir(exist_ok=True)
        self._path.rename(aside)
        self.episode, self._uncommitted, self._referred = Episode(start), [start], ([], [])
        if fork:
            self.commit(*entries[: entries.index(fork) + 1])

    def add(self, entry: Entry) -> None:
        """Apply an entry to the episode. It reaches the file at the next `commit`."""
        self.episode.apply(entry)
        self._uncommitted.append(entry)

    def store(self, message: Message) -> int:
        """Return the message's index in the episode, after adding the message if it is new."""
        number = self.episode.number(message)
        if number is None:
            self.add(message)
            return len(self.episode.messages) - 1
        return number

    def refer(self, messages: Sequence[Message]) -> Spans:
        """Return the messages as ranges of indices, after adding those that are new."""
        known, spans = self._referred if begins_with(messages, self._referred[0]) else ([], [])
        spans = [*spans]
        for number in map(self.store, messages[len(known) :]):
            start = spans.pop()[0] if spans and spans[-1][1] == number else number
            spans.append((start, number + 1))
        self._referred = [*messages], spans
        return spans

    def commit(self, *entries: Entry) -> None:
        """Add these entries, and write all uncommitted entries to the file as one line."""
        for entry in entries:
            self.add(entry)
        append_line(self._path, self._uncommitted)
        self._uncommitted.clear()
