"""An episode's journal on disk: one line of JSON per transaction, so that a kill splits none."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from autocompact.episode import FORMAT_VERSION, Entry, Episode, Message, Spans, Start, begins_with
from autocompact.errors import UserError
from autocompact.files import append_line, drop_cut_line, whole_lines

_decode = msgspec.json.Decoder(list[Entry]).decode


def read_episode(path: Path) -> Episode | None:
    """None if the episode never began. A last line that a kill cut short is left out."""
    lines = whole_lines(path)
    if not lines:
        return None
    try:
        version = msgspec.json.decode(lines[0])[0]["format"]
        if version != FORMAT_VERSION:
            raise UserError(f"{path} has format {version}: upgrade autocompact to read it")
        start, *entries = [entry for line in lines for entry in _decode(line)]
        assert isinstance(start, Start)
        return Episode(start, entries)
    except (msgspec.DecodeError, LookupError, TypeError) as error:
        raise UserError(f"the journal {path} is damaged: {error}") from error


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
