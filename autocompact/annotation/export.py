"""A collection's data/ folder: its examples as JSONL and Parquet, its drops, and its card."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import msgspec
import pyarrow as pa
import pyarrow.parquet

from autocompact.annotation.ledger import Ledger, Spend
from autocompact.annotation.select import Dropped, select
from autocompact.config import RolloutConfig
from autocompact.episode import FORMAT_VERSION, Episode
from autocompact.records.examples import Example
from autocompact.records.folder import read_episodes, read_manifest
from autocompact.utils.files import write_json
from autocompact.utils.results import results_folder

_ROW_GROUP = 32


def _schema(json: Any) -> Any:
    text, bits = pa.string(), pa.list_(pa.int8())
    function = pa.struct({"name": text, "arguments": json})
    call = pa.struct({"id": text, "type": text, "function": function})
    turn = {"role": text, "content": text, "tool_calls": pa.list_(call), "tool_call_id": text}
    turn |= {"loss": pa.bool_(), "corrected": pa.bool_(), "reasoning_content": text}
    columns = {"format": pa.int32(), "id": text, "task": text, "outcome": text}
    columns |= {"kinds": pa.list_(text), "messages": pa.list_(pa.struct(turn))}
    columns |= {"tools": pa.list_(json), "input_ids": pa.list_(pa.int32())}
    return pa.schema(columns | {"loss_mask": bits, "correction_mask": bits, "ids_for": text})


@dataclass
class Card:
    """The counts that describe a collection's data, stored as `card.json`."""

    judge: str
    spend: Spend
    format: int = FORMAT_VERSION
    episodes: int = 0
    examples: int = 0
    kinds: Counter[str] = field(default_factory=Counter)  # The examples of each kind.
    dropped_examples: Counter[str] = field(default_factory=Counter)
    dropped_replies: Counter[str] = field(default_factory=Counter)
    reviews: Counter[str] = field(default_factory=Counter)
    corrections: Counter[str] = field(default_factory=Counter)
    intervention_rate: float | None = None

    def count_reviews(self, episode: Episode) -> None:
        """Count an episode, with its reviews and corrections at each kind of review point."""
        self.episodes += 1
        for review in filter(None, (exchange.review for exchange in episode.exchanges)):
            self.reviews[review.point] += 1
            self.corrections[review.point] += review.correction is not None
            self.intervention_rate = self.corrections.total() / self.reviews.total()

    def count(self, item: Example | Dropped) -> None:
        """Count an example, or a dropped example or reply."""
        if isinstance(item, Example):
            self.examples += 1
            self.kinds.update([*item.kinds] if item.kinds else ("no_compaction",))
        else:
            (self.dropped_replies if item.turn else self.dropped_examples)[item.reason] += 1


def export(config: RolloutConfig) -> Card:
    """Write the `data/` folder from the run's episodes, and return its card."""
    run = Path(config.out)
    card = Card(config.judge.kind, Ledger(run, config.judge.prices).spend)
    with (
        results_folder(run / "data") as folder,
        (folder / "train.jsonl").open("wb") as kept,
        (folder / "dropped.jsonl").open("wb") as dropped,
        pyarrow.parquet.ParquetWriter(folder / "train.parquet", _schema(pa.json_())) as parquet,
    ):
        waiting: list[Example] = []
        for episode in read_episodes(run):
            card.count_reviews(episode)
            for item in select(episode):
                card.count(item)
                line = msgspec.json.encode(item) + b"\n"
                if isinstance(item, Dropped):
                    dropped.write(line)
                else:
                    kept.write(line)
                    waiting.append(item)
            if len(waiting) >= _ROW_GROUP:
                parquet.write_table(_table(waiting))
                waiting.clear()
        if waiting:
            parquet.write_table(_table(waiting))
        write_json(folder / "card.json", card)
        (folder / "README.md").write_text(_card_text(card, config), encoding="utf-8")
    return card


def _table(examples: list[Example]) -> Any:
    """Return the examples as an Arrow table.

    Tools and arguments vary in shape, so they are JSON columns, which `datasets` decodes.
    """
    rows = msgspec.to_builtins(examples)
    for row in rows:
        row["tools"] = [msgspec.json.encode(tool) for tool in row["tools"]]
        for call in (call for turn in row["messages"] for call in turn["tool_calls"] or ()):
            call["function"]["arguments"] = msgspec.json.encode(call["function"]["arguments"])
    return pa.Table.from_pylist(rows, _schema(pa.string())).cast(_schema(pa.json_()))


def _card_text(card: Card, config: RolloutConfig) -> str:
    source = Path(__file__).with_name("card.md.jinja").read_text()
    page = jinja2.Template(source, trim_blocks=True, undefined=jinja2.StrictUndefined)
    [identity] = read_manifest(Path(config.out)).identity.values()
    names = {"tasks": config.tasks.source, "policy": config.policy.model}
    # A card gets published, so it names no folder of this machine.
    names = {key: Path(name).name if Path(name).exists() else name for key, name in names.items()}
    rules = Path(config.judge.rules or "").name
    return f"{page.render(card=card, identity=identity, rules=rules, **names)}\n"
