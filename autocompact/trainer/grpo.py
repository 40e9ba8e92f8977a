"""The asynchronous GRPO loop, which samples groups of episodes while the learner trains.

A group is `grpo.group_size` rollouts of one task. A version of the weights is the number of updates
that they have had. One step goes like this:

1. `_next_batch` starts the groups that `rl/schedule.py` admits, and waits for a batch of them.
2. `_run_group` gives each rollout to the runtime, whose `rollout/runner.py` runs and grades it.
3. `_batch` turns grades into rewards and advantages (`rl/rewards.py`), and episodes into samples
   (`rl/samples.py`).
4. `_update` has the learner take one optimizer step (`trainer/learner.py`).
5. `_step` publishes the new weights to the sampler, and records the metrics.

The gap is the mean absolute difference between the sampler's and the learner's log-probabilities,
on tokens that the current weights sampled. It shows whether the two compute the same model.
"""

import asyncio
import logging
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from statistics import fmean

from tqdm import tqdm

from autocompact.compaction import find_strategy
from autocompact.config import GrpoConfig, RolloutConfig
from autocompact.episode import Episode
from autocompact.errors import InfrastructureError, Interrupted, Stopped, UserError
from autocompact.models.tokens import Request
from autocompact.records.folder import HELD_OUT, TRAINING
from autocompact.rl.batch import Batch, Sample
from autocompact.rl.metrics import (
    ErrorRate,
    Metrics,
    alarms,
    check_gap,
    describe,
    describe_held_out,
)
from autocompact.rl.rewards import load_shaping, reward_of
from autocompact.rl.samples import is_on_policy, load_loss, make_batch, score
from autocompact.rl.schedule import planned_steps, total_groups
from autocompact.rollout.runner import Attempt
from autocompact.tasks.load import split_for_grpo
from autocompact.tasks.task import Task
from autocompact.trainer.checkpoints import Checkpoints
from autocompact.trainer.discards import Discards
from autocompact.trainer.runtime import Runtime
from autocompact.utils.concurrency import for_each
from autocompact.utils.hashing import derive_seed

log = logging.getLogger(__name__)

type Group = list[Episode]
_SHOWN = ("reward", "shaped_reward", "compacted")  # In the progress bar.
_PROBE_TOKENS = 128
_BAR = "!" * 80


class Grpo:
    """Samples groups of episodes while the learner trains on those that have finished."""

    def __init__(
        self,
        config: RolloutConfig,
        settings: GrpoConfig,
        tasks: Sequence[Task],
        runtime: Runtime,
        checkpoints: Checkpoints,
    ) -> None:
        self._config, self._settings = config, settings
        self._shaping, self._loss = load_shaping(settings, config), load_loss(settings)
        self._offers_compact = find_strategy(config.context.strategy).offers_tool
        self._tasks, self._held_out = split_for_grpo(tasks, config.tasks, settings.eval_share)
        if settings.eval_share and not self._held_out:
            log.warning("grpo.eval_share holds out none of these %d tasks: raise it", len(tasks))
        self._runtime, self._checkpoints = runtime, checkpoints
        self._progress, self._schedule = checkpoints.progress, checkpoints.progress.schedule
        self._steps = planned_steps(settings, len(self._tasks))
        self._running: dict[int, asyncio.Task[Group]] = {}
        self._finished: dict[int, Group] = {}
        self._errors, self._discards = ErrorRate(settings), Discards(Path(config.out))
        self._is_ahead = False  # The learner has had an update that is not recorded.

    async def train(self) -> None:
        """Take steps until the planned length or `grpo.max_tokens`, and save a last checkpoint.

        A run that is stopped also saves its last recorded step, if the learner is still at it.
        """
        progress = self._progress
        first_new = self._schedule.next_group
        self._admit()
        self._discards.set_aside_lost_work(progress.step, first_new, self._schedule.pending)
        await self._runtime.publish(progress.step)
        try:
            if self._held_out and progress.step == 0:
                self._checkpoints.record_start(await self._evaluate(0))
            elif self._is_due(progress.metrics) and "eval_solved" not in progress.metrics[-1]:
                # A stop interrupted the last step's evaluation, so run it again.
                self._checkpoints.amend(await self._evaluate(progress.step))
            with tqdm(desc="grpo", total=self._steps, initial=progress.step, unit="step") as bar:
                while progress.step < self._steps and not self._is_spent(progress.metrics):
                    began = time.monotonic()
                    if (numbers := await self._next_batch()) is None:
                        break
                    metrics = await self._step(numbers, began)
                    bar.set_postfix({k: metrics[k] for k in _SHOWN if k in metrics}, False)
                    bar.update()
        except asyncio.CancelledError, Stopped:
            if not self._is_ahead:
                log.info("saving step %d", progress.step)
                self._checkpoints.save()
            raise
        finally:
            for task in self._running.values():
                task.cancel()
            await asyncio.gather(*self._running.values(), return_exceptions=True)
        await asyncio.to_thread(self._checkpoints.save)
        if progress.step < (self._settings.steps or 1) and not self._is_spent(progress.metrics):
            raise UserError(
                f"the tasks ran out after {progress.step} steps, as {self._schedule.dropped} "
                "groups were lost to errors"
            )

    def _is_spent(self, metrics: Sequence[Metrics]) -> bool:
        """Return whether these updates have used up `grpo.max_tokens`."""
        most = self._settings.max_tokens
        return bool(most and sum(step["tokens"] for step in metrics) >= most)

    def _admit(self) -> None:
        """Admit as many new groups as the staleness bound and the remaining steps allow."""
        batches = min(self._settings.max_staleness + 1, self._steps - self._progress.step)
        total = total_groups(self._settings, len(self._tasks))
        self._schedule.admit(self._progress.step, batches * self._settings.batch_size, total)

    async def _next_batch(self) -> list[int] | None:
        """Wait until a batch of groups has finished, and return their numbers.

        Return None if the tasks have run out.
        """
        size, staleness = self._settings.batch_size, self._settings.max_staleness
        while True:
            for number in [number for number, task in self._running.items() if task.done()]:
                self._receive(number, self._running.pop(number).result())
            self._admit()
            for number in self._schedule.pending:
                if number not in self._running and number not in self._finished:
                    self._running[number] = asyncio.create_task(self._run_group(number))
            if batch := self._schedule.choose(self._finished, self._progress.step, size, staleness):
                return batch
            if not self._running:
                return None
            seconds = self._settings.stall_seconds
            done, _ = await asyncio.wait(
                self._running.values(), timeout=seconds, return_when=asyncio.FIRST_COMPLETED
            )
            if not done:
                waiting = f"groups {sorted(self._running)[:5]} are among those awaited"
                raise Interrupted(f"no group ended in grpo.stall_seconds={seconds:g}; {waiting}")

    async def _run_group(self, number: int) -> Group:
        """Run one group's rollouts at once. The group's number decides its task and its seeds."""
        epoch, place = divmod(number, len(self._tasks))
        task = self._tasks[_shuffled(self._config.seed, epoch, len(self._tasks))[place]]
        group: dict[int, Episode] = {}

        async def run(member: int) -> None:
            seed = derive_seed(self._config.seed, task.id, epoch, member)
            group[member] = await self._runtime.run(
                Attempt(TRAINING, f"{number:07d}", task, member, seed)
            )

        await for_each(range(self._settings.group_size), run, self._settings.group_size)
        return [group[member] for member in sorted(group)]

    def _receive(self, number: int, group: Group) -> None:
        """Queue a finished group for training, and stop the run if too many episodes fail.

        A group with fewer than two grades has no baseline, so another takes its place.
        """
        failed = [episode for episode in group if episode.reward is None]
        for episode in group:
            self._errors.add(episode.reward is None)
        if failed and self._errors.is_too_high:
            raise Stopped(
                f"more episodes fail than grpo.max_error_rate={self._settings.max_error_rate:g} "
                f"allows. The latest: {failed[-1].failures[-1]}"
            )
        usable = len(group) - len(failed) >= 2
        for episode in failed if usable else group:
            reason = "error" if episode.reward is None else "alone_in_group"
            self._discards.log(episode, reason, self._progress.step)
        if usable:
            self._finished[number] = group
        else:
            del self._schedule.pending[number]
            self._schedule.dropped += 1

    async def _step(self, numbers: list[int], began: float) -> Metrics:
        """Update the weights, publish them, evaluate them if that is due, and record the step.

        A stop waits for the update, and records it too.
        """
        step, waited = self._progress.step + 1, time.monotonic() - began
        update = asyncio.create_task(self._update(numbers))

        def times() -> Metrics:
            seconds = time.monotonic() - began
            return {"seconds": seconds, "learner_idle": waited / seconds, **self._runtime.metrics()}

        try:
            metrics = await asyncio.shield(update)
            await self._runtime.publish(step)
            metrics |= times()
            if self._is_due([*self._progress.metrics, metrics]):
                metrics |= await self._evaluate(step)
        except asyncio.CancelledError:
            self._record(await update | times())
            raise
        recording = asyncio.create_task(asyncio.to_thread(self._record, metrics))
        try:
            await asyncio.shield(recording)
        finally:
            await recording
        return metrics

    def _record(self, metrics: Metrics) -> None:
        """Warn of any alarm in the step's metrics, and record them."""
        if alarm := "; ".join(alarms([*self._progress.metrics, metrics], self._offers_compact)):
            log.warning("\n%s\nStep %d: %s\n%s", _BAR, self._progress.step + 1, alarm, _BAR)
            metrics["alarm"] = alarm
        self._checkpoints.record(metrics)
        self._is_ahead = False

    def _is_due(self, history: Sequence[Metrics]) -> bool:
        """Return whether the held-out tasks are evaluated after these updates."""
        is_last = len(history) == self._steps or self._is_spent(history)
        return bool(self._held_out) and (is_last or len(history) % self._settings.eval_every == 0)

    async def _update(self, numbers: list[int]) -> Metrics:
        """Take one optimizer step on these groups, and return its metrics."""
        version = self._progress.step
        groups = [self._finished.pop(number) for number in numbers]
        rewards, batch = await asyncio.to_thread(self._batch, groups, version)
        if not any(map(is_on_policy, batch.samples)):
            batch.samples.extend(await self._probe(groups[0], version))
        self._is_ahead = True
        result = await asyncio.to_thread(self._runtime.learner.update, batch)
        check_gap(result.get("gap"), self._settings)
        for number in numbers:
            del self._schedule.pending[number]
        turns = self._config.judge.continuation_turns
        metrics = await asyncio.to_thread(describe, groups, version, turns) | result
        if self._settings.reward:
            metrics["shaped_reward"] = fmean(r for group in rewards for r in group if r is not None)
        metrics["discarded"], self._discards.count = self._discards.count, 0
        return metrics | {"groups": numbers, "group_rewards": rewards}

    def _batch(self, groups: list[Group], version: int) -> tuple[list[list[float | None]], Batch]:
        """Return each group's rewards, and the batch that they give."""
        rewards = [[reward_of(episode, self._shaping) for episode in group] for group in groups]
        pairs = zip(groups, rewards, strict=True)
        scored = [each for pair in pairs for each in score(*pair, self._settings)]
        temperature = self._config.policy.sampling_temperature
        return rewards, make_batch(scored, version, self._settings, self._loss, temperature)

    async def _probe(self, group: Group, version: int) -> list[Sample]:
        """Sample a short reply from the current weights, and return it with an empty loss mask.

        It lets the learner measure the gap when older weights sampled the whole batch.
        """
        prompts = (e.call.prompt_ids for episode in group for e in episode.exchanges[:1])
        if prompt := next(filter(None, prompts), None):
            policy = self._config.policy
            size = min(_PROBE_TOKENS, self._config.context.window - len(prompt))
            request = Request("probe", prompt, size, version, [], policy.sampling_temperature, 1.0)
            with suppress(InfrastructureError, TimeoutError):
                reply = await asyncio.wait_for(self._runtime.sample(request), policy.timeout)
                ids, logprobs = prompt + reply.ids, [0.0] * len(prompt) + reply.logprobs
                current = [False] * len(prompt) + [reply.version == version] * len(reply.ids)
                return [Sample(ids, [0] * len(ids), logprobs, on_policy=current)]
        return []

    async def _evaluate(self, step: int) -> Metrics:
        """Run each held-out task once, and return the metrics.

        The learner waits meanwhile, so that one version of the weights samples every token.
        """
        episodes: list[Episode] = []

        async def run(task: Task) -> None:
            seed = derive_seed(self._config.seed, task.id, 0)
            attempt = Attempt(f"{HELD_OUT}{step:06d}", task.id, task, 0, seed)
            episodes.append(await self._runtime.run(attempt))

        try:
            async with asyncio.timeout(2 * self._settings.stall_seconds):
                await for_each(self._held_out, run, len(self._held_out))
        except TimeoutError:
            raise Interrupted("an evaluation did not end in twice grpo.stall_seconds") from None
        return describe_held_out(episodes)


@lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, count: int) -> list[int]:
    """Return the order of the tasks in one epoch."""
    return random.Random(f"{seed}:{epoch}").sample(range(count), count)
