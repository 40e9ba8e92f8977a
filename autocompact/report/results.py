"""A run's results, computed from its folder alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from autocompact.config import PricesConfig
from autocompact.evaluate.summary import Figures, measure, summarize
from autocompact.runner.folder import read_episodes, read_manifest


@dataclass(frozen=True)
class Results:
    name: str
    job: str
    arms: dict[str, dict[str, Any]]
    episodes: list[Figures]
    metrics: list[dict[str, Any]]  # One for each update of a training job.
    stages: list[str]


def read_results(run: Path) -> Results:
    manifest = read_manifest(run)
    config, arms, episodes = manifest.config, {}, []
    for arm in manifest.identity:
        rates = config["prices"] | config["arms"].get(arm, {}).get("prices", {})
        prices = msgspec.convert(rates, PricesConfig, strict=False)
        if figures := [measure(episode, prices) for episode in read_episodes(run, arm)]:
            arms[arm] = summarize(figures)
            episodes += figures
    path = run / "metrics.jsonl"
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    metrics = [msgspec.json.decode(line) for line in lines]
    stages = [name for name in config["stages"] if (run / name / "manifest.json").exists()]
    return Results(run.absolute().name, config["job"], arms, episodes, metrics, stages)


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
