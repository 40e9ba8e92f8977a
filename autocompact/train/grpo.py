"""The asynchronous GRPO loop: admit groups, take finished ones, update, publish the weights."""

import asyncio
import random
import secrets
import time
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from statistics import fmean

from tqdm import tqdm

from autocompact.config import Config
from autocompact.episode import Episode
from autocompact.errors import UserError
from autocompact.hashing import derive_seed
from autocompact.journal import read_episode
from autocompact.runner.folder import journal_paths
from autocompact.runner.runner import Attempt, for_each
from autocompact.tasks.task import Task
from autocompact.train.advantages import weigh
from autocompact.train.checkpoints import Checkpoints, Metrics
from autocompact.train.ledger import planned_steps, total_groups
from autocompact.train.runtime import Runtime
from autocompact.train.update import Batch

ARM = "train"
Group = list[Episode]


class Grpo:
    def __init__(
        self, config: Config, tasks: Sequence[Task], runtime: Runtime, checkpoints: Checkpoints
    ) -> None:
        self._config, self._settings, self._tasks = config, config.grpo, tasks
        self._runtime, self._checkpoints = runtime, checkpoints
        self._progress, self._ledger = checkpoints.progress, checkpoints.progress.ledger
        self._steps = planned_steps(config.grpo, len(tasks))
        self._running: dict[int, asyncio.Task[Group]] = {}
        self._finished: dict[int, Group] = {}
        self._dropped_in_a_row = 0

    async def train(self) -> None:
        progress = self._progress
        self._set_aside_lost_work()
        await self._runtime.publish(progress.step)
        try:
            with tqdm(desc="grpo", total=self._steps, initial=progress.step, unit="step") as bar:
                while progress.step < self._steps:
                    began = time.monotonic()
                    if (numbers := await self._next_batch()) is None:
                        break
                    metrics = await self._update(numbers, began)
                    await asyncio.to_thread(self._checkpoints.record, metrics)
                    bar.set_postfix({key: metrics[key] for key in ("reward", "compacted")}, False)
                    bar.update()
        finally:
            for task in self._running.values():
                task.cancel()
            await asyncio.gather(*self._running.values(), return_exceptions=True)
        await asyncio.to_thread(self._checkpoints.save)
        if progress.step < (self._settings.steps or 1):
            raise UserError(
                f"the tasks ran out after {progress.step} steps, as {self._ledger.dropped} groups "
                "were lost to errors"
            )

    def _admit(self) -> None:
        batches = min(self._settings.max_staleness + 1, self._steps - self._progress.step)
        total = total_groups(self._settings, len(self._tasks))
        self._ledger.admit(self._progress.step, batches * self._settings.batch_size, total)

    async def _next_batch(self) -> list[int] | None:
        """None if the tasks have run out."""
        size, staleness = self._settings.batch_size, self._settings.max_staleness
        while True:
            for number in [number for number, task in self._running.items() if task.done()]:
                self._receive(number, self._running.pop(number).result())
            self._admit()
            for number in self._ledger.pending:
                if number not in self._running and number not in self._finished:
                    self._running[number] = asyncio.create_task(self._run_group(number))
            if batch := self._ledger.choose(self._finished, self._progress.step, size, staleness):
                return batch
            if not self._running:
                return None
            await asyncio.wait(self._running.values(), return_when=asyncio.FIRST_COMPLETED)

    async def _run_group(self, number: int) -> Group:
        epoch, place = divmod(number, len(self._tasks))
        task = self._tasks[_shuffled(self._config.seed, epoch, len(self._tasks))[place]]
        group: dict[int, Episode] = {}

        async def run(member: int) -> None:
            seed = derive_seed(self._config.seed, task.id, epoch, member)
            group[member] = await self._runtime.run(
                Attempt(ARM, f"{number:07d}", task, member, seed)
            )

        await for_each(range(self._settings.group_size), run, self._settings.group_size)
        return [group[member] for member in sorted(group)]

    def _receive(self, number: int, group: Group) -> None:
        """A group with nothing to compare is dropped, and another takes its place."""
        failed = [episode for episode in group if episode.reward is None]
        if len(group) - len(failed) >= 2:
            self._finished[number], self._dropped_in_a_row = group, 0
            return
        del self._ledger.pending[number]
        self._ledger.dropped += 1
        self._dropped_in_a_row += 1
        if self._dropped_in_a_row >= max(8, self._settings.batch_size):
            raise UserError(f"group after group fails: {failed[-1].failures[-1]}")

    async def _update(self, numbers: list[int], began: float) -> Metrics:
        version, waited = self._progress.step, time.monotonic() - began
        groups = [self._finished.pop(number) for number in numbers]
        rows, tokens = await asyncio.to_thread(weigh, groups, version)
        temperature = self._config.policy.sampling_temperature
        batch = Batch(rows, tokens, self._settings.learning_rate, temperature)
        result = await asyncio.to_thread(self._runtime.learner.update, batch)
        await self._runtime.publish(version + 1)
        for number in numbers:
            del self._ledger.pending[number]
        timing = {"seconds": time.monotonic() - began, "waited": waited}
        return {
            **_describe(groups, version),
            **result,
            "tokens": tokens,
            **timing,
            "groups": numbers,
        }

    def _set_aside_lost_work(self) -> None:
        """Episodes sampled by weights that a kill lost cannot be trained on. The rest go on."""
        run, done_below = Path(self._config.out), self._ledger.next_group
        self._admit()
        for path in journal_paths(run, ARM):
            number = int(path.name.partition(".")[0])
            if number in self._ledger.pending:
                episode = read_episode(path)
                if not episode or max(_versions(episode), default=0) <= self._progress.step:
                    continue
            elif number < done_below:
                continue
            (run / "discarded").mkdir(exist_ok=True)
            path.rename(run / "discarded" / f"{path.stem}.{secrets.token_hex(4)}.jsonl")


@lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, count: int) -> list[int]:
    return random.Random(f"{seed}:{epoch}").sample(range(count), count)


def _versions(episode: Episode) -> set[int]:
    return {version for e in episode.exchanges for version in e.reply.versions or ()}


def _describe(groups: Sequence[Group], version: int) -> Metrics:
    graded = [episode for group in groups for episode in group if episode.reward is not None]
    return {
        "reward": fmean(episode.reward or 0 for episode in graded),
        "compacted": fmean(episode.compacted for episode in graded),
        "mixed_groups": fmean(len({e.reward for e in group} - {None}) > 1 for group in groups),
        "errors": sum(map(len, groups)) - len(graded),
        "staleness": version - min(min(_versions(e), default=version) for e in graded),
    }
