"""A run's results, computed from its folder alone."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from autocompact.analysis.budgets import budgets_of
from autocompact.analysis.figures import Arm, Figures, measure
from autocompact.analysis.fork_values import TIMING, Measurement, summarize_timing
from autocompact.analysis.harness import read_rescored
from autocompact.analysis.summary import summarize
from autocompact.analysis.task_list import ListedTask, read_task_list
from autocompact.config import Config
from autocompact.episode import Episode, Review, spelled
from autocompact.records.folder import is_live, read_episodes, read_manifest
from autocompact.utils.files import read_json, whole_lines

EXAMPLES = "examples.json"
OPTIMIZATION = "optimization.json"
_PARTS = ("check", "contrast", "ut", "successes", "utco")  # Evaluations inside SFT or optimization.
PUBLISHED_COMPACTION_RATE = 0.443  # After SFT, in arXiv 2610.02163.
_CORRECTIONS = 2000
type Visitor = Callable[[Path, Episode, Config], None]


@dataclass(frozen=True)
class Correction:
    episode: str
    turn: int
    review: Review
    proposal: str
    correction: str


@dataclass(frozen=True)
class Results:
    folder: Path
    config: Config
    measured: dict[str, Arm]
    arms: dict[str, dict[str, Any]]  # Their summaries.
    task_list: list[ListedTask]
    metrics: list[dict[str, Any]]  # One for each update, after GRPO's held-out start if any.
    stages: list[Path]
    corrections: list[Correction]  # The first ones.
    identities: dict[str, dict[str, Any]]  # For each arm, all that shapes its results.
    configs: dict[str, Config]  # Each arm's.
    is_live: bool  # A job is running in the folder.
    details: dict[str, Any]  # A collection's `data`; SFT's `examples` and `check`.

    @property
    def job(self) -> str:
        return self.config.job

    @property
    def columns(self) -> list[str]:
        keys = dict.fromkeys(key for update in self.metrics for key in update)
        return [key for key in keys if key not in ("groups", "group_rewards", "alarm")]

    def state(self, episode: Figures) -> str:
        """Return the episode's outcome, or else why it has none."""
        if episode.outcome != "error" or episode.failed:
            return episode.outcome
        return "running" if self.is_live else "unfinished"

    @property
    def alarm(self) -> str | None:
        last = self.metrics[-1] if self.metrics else {}
        return f"Step {last['step']}: {last['alarm']}." if "alarm" in last else None


def read_results(run: Path, visit: Visitor | None = None) -> Results:
    """`visit` sees each episode, so that no journal is read twice."""
    manifest, task_list = read_manifest(run), read_task_list(run)
    config, arms = manifest.settings(), {}
    corrections: list[Correction] = []
    evaluations = sorted(path.name for path in (run / "episodes").glob("*"))  # GRPO's.
    free = _empty_passes(task_list)
    for arm in dict.fromkeys([*manifest.identity, *evaluations]):
        settings, figures = manifest.settings(arm), []
        budgets = budgets_of(run, config.evaluation, settings) if manifest.is_evaluation else []
        for episode in read_episodes(run, arm, skim=True):
            figures.append(measure(episode, settings, budgets))
            corrections += islice(_corrections(episode), _CORRECTIONS - len(corrections))
            if visit:
                visit(run, episode, settings)
        if figures:
            planned, failing = _planned(config, task_list, figures), _gold_fails(task_list)
            rescored = read_rescored(run, arm, config.repeats)
            arms[arm] = Arm(figures, planned, settings.prices, budgets, failing, rescored, free)
    summaries = {name: summarize(arm) for name, arm in arms.items()}
    if reference := summaries.get(config.evaluation.reference or ""):
        for summary in summaries.values():
            share = summary["solved"] / reference["solved"] if reference["solved"] else None
            summary |= {"reference": config.evaluation.reference, "share_of_reference": share}
    details = _details(run)
    if config.timing.after_steps and (run / TIMING).exists():
        solved = {name: arm.solved() for name, arm in arms.items()}
        measured = read_json(run / TIMING, Measurement)
        details["timing"], won = summarize_timing(measured, solved, config.timing.fixed)
        summaries = {name: summary | won[name] for name, summary in summaries.items()}
    metrics = [msgspec.json.decode(line) for line in whole_lines(run / "metrics.jsonl")]
    names = dict.fromkeys([*config.stages, *_PARTS])
    stages = [run / name for name in names if (run / name / "manifest.json").exists()]
    about = manifest.identity, {arm: manifest.settings(arm) for arm in arms}, is_live(run)
    return Results(
        run, config, arms, summaries, task_list, metrics, stages, corrections, *about, details
    )


def _planned(
    config: Config, task_list: list[ListedTask], episodes: list[Figures]
) -> dict[str, int]:
    listed = Counter({line.instance_id: config.repeats for line in task_list})
    return listed | Counter(episode.task for episode in episodes)


def _gold_fails(task_list: list[ListedTask]) -> list[str] | None:
    if all(line.gold_passes is None for line in task_list):
        return None
    return [line.instance_id for line in task_list if line.gold_passes is False]


def _empty_passes(task_list: list[ListedTask]) -> list[str] | None:
    if all(line.empty_passes is None for line in task_list):
        return None
    return [line.instance_id for line in task_list if line.empty_passes]


def _corrections(episode: Episode) -> Iterator[Correction]:
    for turn, exchange in enumerate(episode.exchanges, 1):
        if exchange.review and exchange.review.correction is not None:
            versions = episode.messages[exchange.call.reply], exchange.reply
            yield Correction(episode.start.id, turn, exchange.review, *map(spelled, versions))


def _details(run: Path) -> dict[str, Any]:
    files = {"data": run / "data/card.json", "examples": run / EXAMPLES}
    files["optimization"] = run / OPTIMIZATION
    found = {key: read_json(path, dict[str, Any]) for key, path in files.items() if path.exists()}
    if (run / "check/manifest.json").exists():
        for arm in read_results(run / "check").arms.values():
            found["check"] = arm | {"published_compacted": PUBLISHED_COMPACTION_RATE}
    return found
