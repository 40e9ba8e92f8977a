"""The Python API: run a recipe, roll out a task, open a run, and make training samples."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from autocompact.config import Config, GrpoConfig
from autocompact.episode import Episode
from autocompact.errors import UserError
from autocompact.records import folder
from autocompact.records.journal import read_episode
from autocompact.rl.batch import Sample
from autocompact.rl.metrics import trained_groups
from autocompact.rl.rewards import Reward, load_shaping, reward_of
from autocompact.rl.samples import score
from autocompact.tasks.task import Task
from autocompact.utils import plugins
from autocompact.utils.files import read_json, whole_lines
from autocompact.utils.stopping import awaiting, blocking

type Override = str | Mapping[str, object]
_PLUGIN_KEYS = (
    *("agent.tools", "agent.loop", "context.strategy", "judge.rules", "tasks.source"),
    *("sandbox.backend", "grader", "grpo.reward", "grpo.loss"),
)


class Run:
    """A run folder, finished or not. Each call reads the folder as it is then."""

    def __init__(self, path: str | PathLike[str], description: str | None = None) -> None:
        self.path = Path(path).expanduser().absolute()  # The run folder.
        self._description = description
        folder.read_manifest(self.path)  # This refuses a folder that holds no run.

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def summary(self) -> dict[str, Any]:
        """The content of `summary.json`, which has each arm's figures under "arms"."""
        if not (path := self.path / "summary.json").exists():
            raise UserError(f"{self.path} has no summary.json yet, as its job has not ended")
        return read_json(path, dict[str, Any])

    @property
    def config(self) -> Config:
        """The settings with which the job last ran."""
        return folder.read_manifest(self.path).settings()

    @property
    def arms(self) -> list[str]:
        """The names of its arms. A training job has one, "train"."""
        return list(folder.read_manifest(self.path).identity)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of `metrics.jsonl`, one for each update of a training job."""
        return [json.loads(line) for line in whole_lines(self.path / "metrics.jsonl")]

    @property
    def stages(self) -> dict[str, Run]:
        """The runs of the recipe's stages, by their names."""
        begun = (
            name for name in self.config.stages if (self.path / name / "manifest.json").exists()
        )
        return {name: Run(self.path / name) for name in begun}

    def episodes(self, arm: str | None = None) -> Iterator[Episode]:
        """Yield the episodes of one arm or of all, one at a time. An error's `reward` is None."""
        return folder.read_episodes(self.path, self._checked(arm) if arm else "*")

    def episode(self, name: str) -> Episode:
        """Return the episode with this id, such as "train/0000003.1"."""
        return folder.find_episode(self.path, name)

    def samples(self, arm: str | None = None, reward: Reward | None = None) -> Iterator[Sample]:
        """Yield training samples for another trainer, reading one group at a time.

        A GRPO run gives the groups that it trained on, with the rewards that they had. In any
        other run, a group is an arm's repeats of one task. `reward` replaces `grpo.reward`.
        """
        manifest, updates = folder.read_manifest(self.path), trained_groups(self.metrics)
        trained = {f"{folder.TRAINING}/{n:07d}": rewards for n, (_, rewards) in updates.items()}
        for name in [self._checked(arm)] if arm else self.arms:
            config = manifest.settings(name)
            config.grpo.reward = None  # Its values are stored, so its code need not be run.
            shaping = [*load_shaping(config.grpo, config), *filter(None, [reward])]
            named = ((f"{name}/{p.stem}", p) for p in folder.journal_paths(self.path, name))
            for key, paths in _grouped(named).items():
                if config.job == "grpo" and name == folder.TRAINING and key not in trained:
                    continue
                group = [episode for path in paths if (episode := read_episode(path))]
                if not reward and (stored := trained.get(key)):
                    rewards = [stored[episode.start.member] for episode in group]
                else:
                    rewards = [reward_of(episode, shaping) for episode in group]
                yield from _samples(group, rewards, config.grpo)

    def describe(self) -> str:
        """Return the table of arms and the findings in words, as `autocompact run` prints them."""
        from autocompact.report.html import Report
        from autocompact.report.terminal import conclusion

        return self._description or conclusion(Report([self.path], self.path / "report.html"))

    def _checked(self, arm: str) -> str:
        known = {*self.arms, *(path.name for path in (self.path / "episodes").glob("*"))}
        if arm not in known:
            raise UserError(f"{self.path} has no arm {arm}, only {', '.join(sorted(known))}")
        return arm


def open_run(path: str | PathLike[str]) -> Run:
    """Open a run folder that any release has written."""
    return Run(path)


def run(recipe: str | PathLike[str], *overrides: Override) -> Run:
    """Run a recipe or resume it, as `autocompact run` does, and return its run.

    `recipe` is a YAML file or a bundled name. An override is a `"key=value"` word as on the
    command line, or a mapping from such keys to Python values. There, a key that takes
    `file.py:Name` takes the object itself too. A fault in the input raises `UserError`.
    """
    return blocking(partial(_run, recipe, overrides))


async def run_async(recipe: str | PathLike[str], *overrides: Override) -> Run:
    """Do what `run` does, on a thread of its own. If cancelled, the job saves its work first."""
    return await awaiting(partial(_run, recipe, overrides))


def roll_out(recipe: str | PathLike[str], task: str | Task, *overrides: Override) -> list[Episode]:
    """Run one task `repeats` times with the recipe's policy, and return the graded episodes.

    `task` is a `Task`, or an id in `tasks.source`. No stage or arm of the recipe is run, and the
    episodes run on this machine. They are stored only if the overrides name an `out`.
    An episode that an error ended has no reward. If all of them end so, this raises `UserError`.
    """
    return blocking(partial(_roll_out, recipe, task, overrides))


async def roll_out_async(
    recipe: str | PathLike[str], task: str | Task, *overrides: Override
) -> list[Episode]:
    """Do what `roll_out` does, on a thread of its own."""
    return await awaiting(partial(_roll_out, recipe, task, overrides))


def samples(
    episodes: Iterable[Episode], reward: Reward | None = None, min_std: float = 0
) -> list[Sample]:
    """Turn episodes into training samples, with GRPO's advantages.

    Episodes whose ids differ only in the last number are one group, as an arm's repeats of a task
    are. An episode with no grade gives no sample. `reward` reshapes the 0/1 outcome, and
    `min_std` is a floor under each group's standard deviation, as `grpo.min_std` is.
    """
    shaping, settings = [reward] if reward else [], GrpoConfig(min_std=min_std)
    found: list[Sample] = []
    for group in _grouped((episode.start.id, episode) for episode in episodes).values():
        found += _samples(group, [reward_of(episode, shaping) for episode in group], settings)
    return found


def _samples(
    group: Sequence[Episode], rewards: Sequence[float | None], settings: GrpoConfig
) -> Iterator[Sample]:
    return (sample for scored in score(group, rewards, settings) for sample in scored.samples())


def _grouped[Item](named: Iterable[tuple[str, Item]]) -> dict[str, list[Item]]:
    """Sort items into groups by their episodes' ids, which end in the member's number."""
    groups = defaultdict(list)
    for name, item in named:
        groups[name.rpartition(".")[0]].append(item)
    return groups


def _run(recipe: str | PathLike[str], overrides: Sequence[Override]) -> Run:
    from autocompact.jobs.run import run_recipe
    from autocompact.report.terminal import conclusion

    with _as_words(overrides) as words:
        report = run_recipe(fspath(recipe), words)
    return Run(report.path.parent, conclusion(report))


def _roll_out(
    recipe: str | PathLike[str], task: str | Task, overrides: Sequence[Override]
) -> list[Episode]:
    from autocompact.jobs.replay import roll_out

    if isinstance(task, Task):
        overrides, task = [*overrides, {"tasks.source": [task], "tasks.split": None}], task.id
    with _as_words(overrides) as words, tempfile.TemporaryDirectory() as scratch:
        return roll_out(fspath(recipe), task, words, scratch)


@contextmanager
def _as_words(overrides: Sequence[Override]) -> Iterator[list[str]]:
    """Give the overrides as the command line has them. Objects have names while the block lasts."""

    def plain(key: str, value: object) -> object:
        if isinstance(value, PathLike):
            return fspath(value)
        if value is None or isinstance(value, str | int | float):
            return value
        if key.endswith("tasks.source") and isinstance(value, Iterable):
            return names.enter_context(plugins.named(list(value)))
        if isinstance(value, Mapping):
            return {inner: plain(f"{key}.{inner}", item) for inner, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(key, item) for item in value]
        if not key.endswith(_PLUGIN_KEYS):
            keys = ", ".join(_PLUGIN_KEYS)
            raise UserError(f"{key} cannot be a {type(value).__name__}: objects go in {keys}")
        return names.enter_context(plugins.named(value))

    with plugins.pinned(), ExitStack() as names:
        words = []
        for override in overrides:
            if isinstance(override, str):
                words.append(override)
            elif isinstance(override, Mapping):
                words += [
                    f"{k}={json.dumps(plain(k, v), ensure_ascii=False)}"
                    for k, v in override.items()
                ]
            else:
                raise UserError(f'an override is a "key=value" word or a mapping, not {override!r}')
        yield words
