"""The paid judge's ledger, `judge.jsonl`: each request, logged before sending, and its result."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from autocompact.agent.review import Verdict
from autocompact.config import PricesConfig
from autocompact.episode import FORMAT_VERSION, Usage
from autocompact.errors import UserError
from autocompact.records.cost import price
from autocompact.utils.files import append_line, whole_lines

NAME = "judge.jsonl"


class Sent(msgspec.Struct, tag="sent", tag_field="entry"):
    """The ledger's entry for a request that is about to be sent."""

    format: int
    number: int
    episode: str
    turn: int
    question: str  # A hash of the whole question.
    most: Usage  # The most that the request can be charged.


class Answered(msgspec.Struct, tag="answered", tag_field="entry", omit_defaults=True):
    """The ledger's entry for a request's result: its usage, and its verdict or its fault."""

    number: int
    usage: Usage | None  # None if the provider may have charged, and did not say how much.
    verdict: Verdict | None = None
    fault: str | None = None


@dataclass
class Spend:
    """The totals of all requests to the judge."""

    requests: int = 0
    invalid_replies: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    usd: float = 0.0  # By the provider's own counts.
    unconfirmed_usd: float = 0.0  # The most that requests without counts can have cost.


class Ledger:
    """Keeps the judge's spending and verdicts on disk, so that both survive a resume."""

    def __init__(self, run: Path, prices: PricesConfig) -> None:
        self.spend = Spend()
        self.verdicts: dict[str, Verdict] = {}
        self._path, self._prices = run / NAME, prices
        self._open: dict[int, Sent] = {}
        for entry in self._read():
            self._apply(entry)

    def send(self, episode: str, turn: int, question: str, most: Usage) -> int:
        """Record a request before it is sent, and return its number."""
        sent = Sent(FORMAT_VERSION, self.spend.requests, episode, turn, question, most)
        self.add(sent)
        return sent.number

    def add(self, entry: Sent | Answered) -> None:
        """Append an entry to the file, and update the totals."""
        append_line(self._path, entry)
        self._apply(entry)

    def _read(self) -> Iterator[Sent | Answered]:
        decoder: msgspec.json.Decoder[Sent | Answered] = msgspec.json.Decoder(Sent | Answered)
        try:
            yield from map(decoder.decode, whole_lines(self._path))
        except msgspec.DecodeError as error:
            raise UserError(f"{self._path} is damaged: {error}") from error

    def _apply(self, entry: Sent | Answered) -> None:
        spend = self.spend
        if isinstance(entry, Sent):
            if entry.format != FORMAT_VERSION:
                raise UserError(f"{self._path} has a newer format: upgrade autocompact to read it")
            self._open[entry.number] = entry
            spend.requests += 1
        else:
            if entry.verdict:
                self.verdicts[self._open[entry.number].question] = entry.verdict
            spend.invalid_replies += entry.fault is not None
            if usage := entry.usage:
                del self._open[entry.number]
                spend.input_tokens += usage.input
                spend.cached_tokens += usage.cached or 0
                spend.output_tokens += usage.output
                spend.usd += price(usage, self._prices)
        spend.unconfirmed_usd = sum(price(s.most, self._prices) for s in self._open.values())
