"""`job=optimize`: improves a compression guideline by ACON's two steps.

The first step (UT, for utility) finds a guideline that loses less. The second (CO, for compression)
starts from that one, and finds a guideline that writes less.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from autocompact.compaction.guideline import GuidelineFile, load_guideline
from autocompact.config import Config, EvaluationConfig
from autocompact.episode import FORMAT_VERSION, Episode
from autocompact.errors import UserError
from autocompact.jobs import evaluate
from autocompact.jobs.admit import admit
from autocompact.jobs.identity import identity, record_run
from autocompact.jobs.optimizer import (
    Optimizer,
    about_episodes,
    about_guideline,
    load_instructions,
    proposed,
)
from autocompact.jobs.recipe import Job
from autocompact.records.folder import read_episodes
from autocompact.report.results import OPTIMIZATION, read_results
from autocompact.tasks.task import Task
from autocompact.utils.files import write_json
from autocompact.utils.hashing import digest
from autocompact.utils.results import write_result

log = logging.getLogger(__name__)
type Episodes = dict[str, list[Episode]]  # The graded episodes of each task.


def run(job: Job, tasks: Sequence[Task]) -> None:
    """Optimize the guideline, and leave the results in `ut.yaml` and `utco.yaml`."""
    config = job.config
    prompts = {"optimize.prompts": digest(load_instructions(config))}
    record_run(config, {"optimize": identity(config, tasks) | prompts})
    _Optimization(config, admit(config, tasks)).run()


class _Optimization:
    """One run of both steps. Its evaluations and answers are stored, so that it can resume."""

    def __init__(self, config: Config, tasks: Sequence[Task]) -> None:
        self._config, self._run, self._tasks = config, Path(config.out), tasks
        self._optimizer, self._say = Optimizer(config), load_instructions(config)
        self._record: dict[str, Any] = {"format": FORMAT_VERSION}

    def run(self) -> None:
        first = self._config.context.guideline
        self._evaluate("contrast", self._tasks, {"none": None, "initial": first})
        whole, compressed = self._read("contrast", "none"), self._read("contrast", "initial")
        if not any(episode.compacted for found in compressed.values() for episode in found):
            raise UserError(
                "nothing was compressed, so there is nothing to optimize: lower "
                "context.history_tokens or context.observation_threshold, with a new `out`"
            )
        failed = {task: found for task, each in compressed.items() if (found := _lost(each))}
        solved = {task: found for task, each in whole.items() if (found := _won(each))}
        broken = {task: found for task, found in failed.items() if task in solved}
        questions = {
            task: about_episodes(solved_without_compression=solved.get(task), failed=episode)
            for task, episode in (broken or failed).items()
        }
        self._record["broken_by_compression"] = len(broken)
        ut = self._step(
            "ut", load_guideline(first), questions, self._say.diagnose, self._say.improve
        )

        self._evaluate("successes", self._tasks, {"ut": str(self._run / "ut.yaml")})
        successes = {task: _won(each) for task, each in self._read("successes", "ut").items()}
        questions = {t: about_episodes(solved=e) for t, e in successes.items() if e and e.compacted}
        self._step("utco", ut, questions, self._say.find_unused, self._say.shorten)
        write_json(self._run / OPTIMIZATION, self._record | {"usd": self._optimizer.spent_usd})

    def _step(
        self, name: str, start: GuidelineFile, questions: dict[str, Any], study: str, rewrite: str
    ) -> GuidelineFile:
        """Study the episodes, propose new guidelines, and write and return the best one.

        The candidates compete on the tasks that were studied. With none to study, the guideline
        stays.
        """
        settings, part = self._config.optimize, self._config.context.compress
        studied = sorted(questions, key=digest)[: settings.episodes]
        chosen, self._record[name] = getattr(start, part), {"tasks": studied}
        if studied:
            findings = self._optimizer.ask(study, {f"{name}.{t}": questions[t] for t in studied})
            numbers = range(1, settings.candidates + 1)
            asked = {
                f"{name}-candidate.{n}": about_guideline(chosen, findings, n, len(numbers))
                for n in numbers
            }
            texts = dict.fromkeys(map(proposed, self._optimizer.ask(rewrite, asked)))
            candidates = {f"candidate_{n}": text for n, text in enumerate(texts, 1)}
            chosen = candidates[self._best(name, start, candidates, studied)]
        else:
            log.warning("%s: there is no episode to learn from, so the guideline stays", name)
        return self._write(self._run / f"{name}.yaml", start, name, chosen)

    def _best(
        self, name: str, start: GuidelineFile, candidates: dict[str, str], ids: list[str]
    ) -> str:
        """Return the candidate that solves the most, and among equals has the agent read least."""
        (folder := self._run / "candidates").mkdir(exist_ok=True)
        paths = {arm: folder / f"{name}.{arm}.yaml" for arm in candidates}
        for arm, text in candidates.items():
            self._write(paths[arm], start, f"{name}-{arm}", text)
        tasks = [task for task in self._tasks if task.id in ids]
        self._evaluate(name, tasks, {arm: str(path) for arm, path in paths.items()})
        arms = read_results(self._run / name).arms
        scores = {arm: (found["solved"], found["dependency"] or 0) for arm, found in arms.items()}
        best = min(candidates, key=lambda arm: (-scores[arm][0], scores[arm][1]))
        self._record[name] |= {"chosen": best, "solved": {a: s[0] for a, s in scores.items()}}
        return best

    def _write(self, path: Path, start: GuidelineFile, step: str, text: str) -> GuidelineFile:
        config = self._config
        helpers = {"compressor": config.compressor.model, "optimizer": config.optimizer.model}
        models = {role: model or config.policy.model for role, model in helpers.items()}
        guideline = replace(
            start,
            version=f"{start.version}+{step}.{digest(text)[:8]}",
            models={"policy": config.policy.model, **models},
            **{config.context.compress: text},
        )
        write_result(path, msgspec.yaml.encode(guideline))
        return guideline

    def _evaluate(self, name: str, tasks: Sequence[Task], arms: dict[str, str | None]) -> None:
        """Evaluate each arm's guideline, where None means no compression.

        A finished evaluation is not run again, even for its errors, as later steps depend on it.
        """
        if (mark := self._run / name / ".finished").exists():
            return
        config = replace(
            self._config,
            job="evaluate",
            out=str(self._run / name),
            tasks=replace(self._config.tasks, validate=False),
            evaluation=EvaluationConfig(budgets=(), gold=False),
        )
        plain = replace(config.context, strategy="none", force_at=None)
        contexts = {
            arm: replace(config.context, guideline=path) if path else plain
            for arm, path in arms.items()
        }
        evaluate.run(
            Job(config, {a: replace(config, context=c) for a, c in contexts.items()}), tasks
        )
        mark.touch()

    def _read(self, name: str, arm: str) -> Episodes:
        found: Episodes = defaultdict(list)
        for episode in read_episodes(self._run / name, arm):
            found[episode.start.task] += [episode] if episode.grade else []
        return found


def _won(episodes: Sequence[Episode]) -> Episode | None:
    return next((episode for episode in episodes if episode.reward), None)


def _lost(episodes: Sequence[Episode]) -> Episode | None:
    """Return a failed episode that was compressed, as only there can a guideline be at fault."""
    return next((e for e in episodes if not e.reward and e.compacted), None)
