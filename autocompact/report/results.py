"""Computes a run's results from its folder alone."""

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
_CORRECTIONS = 2000  # The most corrections that are kept.
type Visitor = Callable[[Path, Episode, Config], None]


@dataclass(frozen=True)
class Correction:
    """A reply that the judge discarded, and the reply that it wrote instead."""

    episode: str
    turn: int
    review: Review
    proposal: str
    correction: str


@dataclass(frozen=True)
class Results:
    """All that a report shows of one run, apart from the episodes' text."""

    folder: Path
    config: Config
    measured: dict[str, Arm]  # The figures of each arm's episodes.
    arms: dict[str, dict[str, Any]]  # Each arm's summary.
    task_list: list[ListedTask]
    # One entry for each update. GRPO's held-out evaluation before training may come first.
    metrics: list[dict[str, Any]]
    stages: list[Path]  # The folders of the runs inside this one.
    corrections: list[Correction]  # The judge's first corrections.
    identities: dict[str, dict[str, Any]]  # For each arm, all that shapes its results.
    configs: dict[str, Config]  # Each arm's config.
    is_live: bool  # Whether a job is running in the folder.
    details: dict[str, Any]  # `data`, `examples`, `check`, `optimization` or `timing`, by job.

    @property
    def job(self) -> str:
        """The name of the job that made the run."""
        return self.config.job

    @property
    def columns(self) -> list[str]:
        """The names of the training metrics that a table or a plot can show."""
        keys = dict.fromkeys(key for update in self.metrics for key in update)
        return [key for key in keys if key not in ("groups", "group_rewards", "alarm")]

    def state(self, episode: Figures) -> str:
        """Return the episode's outcome, or else why it has none."""
        if episode.outcome != "error" or episode.failed:
            return episode.outcome
        return "running" if self.is_live else "unfinished"

    @property
    def alarm(self) -> str | None:
        """The alarm that the latest training update raised, if it raised one."""
        last = self.metrics[-1] if self.metrics else {}
        return f"Step {last['step']}: {last['alarm']}." if "alarm" in last else None


def read_results(run: Path, visit: Visitor | None = None) -> Results:
    """Read a run's folder, and return its results.

    `visit` is called with each episode, so that a caller need not read the journals again.
    """
    manifest, task_list = read_manifest(run), read_task_list(run)
    config, arms = manifest.settings(), {}
    corrections: list[Correction] = []
    # GRPO's evaluations have folders of episodes, but are not arms in the manifest.
    evaluations = sorted(path.name for path in (run / "episodes").glob("*"))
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
    """Return each task's number of episodes: those planned, or those found if they are more."""
    listed = Counter({line.instance_id: config.repeats for line in task_list})
    return listed | Counter(episode.task for episode in episodes)


def _gold_fails(task_list: list[ListedTask]) -> list[str] | None:
    """Return the tasks that their gold patch fails, or None if no gold patch was graded."""
    if all(line.gold_passes is None for line in task_list):
        return None
    return [line.instance_id for line in task_list if line.gold_passes is False]


def _empty_passes(task_list: list[ListedTask]) -> list[str] | None:
    """Return the tasks that pass with no change, or None if that was not checked."""
    if all(line.empty_passes is None for line in task_list):
        return None
    return [line.instance_id for line in task_list if line.empty_passes]


def _corrections(episode: Episode) -> Iterator[Correction]:
    for turn, exchange in enumerate(episode.exchanges, 1):
        if exchange.review and exchange.review.correction is not None:
            versions = episode.messages[exchange.call.reply], exchange.reply
            yield Correction(episode.start.id, turn, exchange.review, *map(spelled, versions))


def _details(run: Path) -> dict[str, Any]:
    """Return what a collection, SFT or an optimization stored about itself."""
    files = {"data": run / "data/card.json", "examples": run / EXAMPLES}
    files["optimization"] = run / OPTIMIZATION
    found = {key: read_json(path, dict[str, Any]) for key, path in files.items() if path.exists()}
    if (run / "check/manifest.json").exists():
        for arm in read_results(run / "check").arms.values():
            found["check"] = arm | {"published_compacted": PUBLISHED_COMPACTION_RATE}
    return found
