"""A run's results, computed from its folder alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from autocompact.config import PricesConfig
from autocompact.episode import Episode, Message, Review
from autocompact.evaluate.summary import Figures, measure, summarize
from autocompact.files import read_json, whole_lines
from autocompact.runner.folder import read_episodes, read_manifest

EXAMPLES = "examples.json"
PUBLISHED_COMPACTION_RATE = 0.443  # After SFT, in arXiv 2610.02163.
LISTED = 2000


@dataclass(frozen=True)
class Correction:
    episode: str
    turn: int
    review: Review
    proposal: str
    correction: str


@dataclass(frozen=True)
class Results:
    name: str
    job: str
    arms: dict[str, dict[str, Any]]
    episodes: list[Figures]
    metrics: list[dict[str, Any]]  # One for each update of a training job.
    stages: list[str]
    corrections: list[Correction]  # The first ones.
    details: dict[str, Any]  # A collection's `data`; SFT's `examples` and `check`.

    @property
    def columns(self) -> list[str]:
        keys = dict.fromkeys(key for update in self.metrics for key in update)
        return [key for key in keys if key not in ("groups", "alarm")]

    @property
    def alarm(self) -> str | None:
        last = self.metrics[-1] if self.metrics else {}
        return f"Step {last['step']}: {last['alarm']}." if "alarm" in last else None


def read_results(run: Path) -> Results:
    manifest = read_manifest(run)
    config, arms, episodes = manifest.config, {}, []
    corrections: list[Correction] = []
    evaluations = sorted(path.name for path in (run / "episodes").glob("*"))  # GRPO's.
    for arm in dict.fromkeys([*manifest.identity, *evaluations]):
        rates = config["prices"] | config["arms"].get(arm, {}).get("prices", {})
        prices = msgspec.convert(rates, PricesConfig, strict=False)
        figures = []
        for episode in read_episodes(run, arm):
            figures.append(measure(episode, prices))
            corrections += islice(_corrections(episode), LISTED - len(corrections))
        if figures:
            arms[arm] = summarize(figures)
            episodes += figures
    metrics = [msgspec.json.decode(line) for line in whole_lines(run / "metrics.jsonl")]
    stages = [n for n in (*config["stages"], "check") if (run / n / "manifest.json").exists()]
    name = run.absolute().name
    return Results(name, config["job"], arms, episodes, metrics, stages, corrections, _details(run))


def _corrections(episode: Episode) -> Iterator[Correction]:
    for turn, exchange in enumerate(episode.exchanges, 1):
        if exchange.review and exchange.review.correction is not None:
            versions = episode.messages[exchange.call.reply], exchange.reply
            yield Correction(episode.start.id, turn, exchange.review, *map(spelled, versions))


def spelled(message: Message) -> str:
    """A message's text and calls, for people to read."""
    calls = [
        f"{call.name}({', '.join(f'{key}={value!r}' for key, value in call.arguments.items())})"
        for call in message.calls
    ]
    return "\n".join(filter(None, [message.content, *calls]))


def _details(run: Path) -> dict[str, Any]:
    files = {"data": run / "data/card.json", "examples": run / EXAMPLES}
    found = {key: read_json(path, dict[str, Any]) for key, path in files.items() if path.exists()}
    if (run / "check/manifest.json").exists():
        for arm in read_results(run / "check").arms.values():
            found["check"] = arm | {"published_compacted": PUBLISHED_COMPACTION_RATE}
    return found


def headlines(results: Results) -> list[str]:
    """What a job came to, in words."""
    lines = [results.alarm] if results.alarm else []
    if card := results.details.get("data"):
        kinds = ", ".join(f"{kind} {count}" for kind, count in card["kinds"].items())
        lines.append(
            f"{card['examples']} examples ({kinds}); {sum(card['dropped_examples'].values())} "
            f"dropped. The judge corrected {card['intervention_rate'] or 0:.1%} of the proposals, "
            f"for ${card['spend']['usd']:.2f}."
        )
    if examples := results.details.get("examples"):
        lines.append(
            f"{examples['training']} examples for training and {examples['validation']} for "
            f"validation; {len(examples['too_long'])} left out as too long."
        )
    if results.metrics and "validation_loss" in results.metrics[-1]:
        lines.append(f"Validation loss: {results.metrics[-1]['validation_loss']:.4g}.")
    if (check := results.details.get("check")) and check["compacted"] is not None:
        lines.append(
            f"It compacts in {check['compacted']:.1%} of {check['episodes'] - check['errors']} "
            f"held-out episodes (published: {PUBLISHED_COMPACTION_RATE:.1%})."
        )
    return lines


def arms_table(results: Results) -> list[list[str]]:
    """The headline figures as text, with a row of headings first."""
    columns = {
        "episodes": ("episodes", "d"),
        "errors": ("errors", "d"),
        "solved": ("solved", ".1%"),
        "compacted": ("compacted", ".1%"),
        "steps": ("steps", ".1f"),
        "peak_tokens": ("peak tokens", ".0f"),
        "cost_usd": ("cost, USD", ".3g"),
    }
    rows = [["arm", *(heading for heading, _ in columns.values())]]
    for name, arm in results.arms.items():
        cells = ["-" if arm[k] is None else format(arm[k], f) for k, (_, f) in columns.items()]
        rows.append([name, *cells])
    return rows
