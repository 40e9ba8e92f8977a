"""Runs episodes in Ray actors. Their questions go back to the driver, which alone has the judge."""

import asyncio
import gc
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any, cast

import ray
from ray.exceptions import RayError, RayTaskError

from autocompact.agent.review import Question, Reviewer, Verdict
from autocompact.cluster.connection import own_errors
from autocompact.cluster.nodes import Node, by_preference
from autocompact.config import Mode, RolloutConfig
from autocompact.episode import Episode
from autocompact.errors import InfrastructureError, Interrupted, UserError
from autocompact.models.load import load_policy
from autocompact.models.tokens import Sampler
from autocompact.rollout.runner import Attempt, Runner
from autocompact.utils.hashing import derive_seed
from autocompact.utils.plugins import Bundle

log = logging.getLogger(__name__)
type Answer = Verdict | InfrastructureError

_RESTARTS = 8  # After this many restarts of its worker, an episode moves to another node.


@dataclass
class _Running:
    """An episode that is under way, and the question for the judge that it is waiting on."""

    task: asyncio.Task[Episode]
    question: Question | None = None
    answers: asyncio.Queue[Answer] = field(default_factory=asyncio.Queue)
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class EpisodeWorker:
    """A Ray actor that runs many episodes at once, with a `Runner` of its own."""

    def __init__(
        self,
        config: RolloutConfig,
        mode: Mode,
        bundle: Bundle,
        sampler: Sampler | None,
        judged: bool,
    ) -> None:
        bundle.install()
        policy = load_policy(config, sampler)
        self._runner = Runner(config, policy, self._ask if judged else None, mode)
        self._running: dict[str, _Running] = {}
        # Without this, each full collection walks all loaded libraries while every episode waits.
        gc.freeze()

    async def advance(
        self, attempt: Attempt, turn: int, answer: Answer | None
    ) -> Question | Episode:
        """Deliver the judge's answer, if any, and return the next question or the ended episode.

        Ray may repeat a call, so an answer names the turn that it belongs to.
        """
        if attempt.id not in self._running:
            self._running[attempt.id] = _Running(asyncio.create_task(self._run(attempt)))
        running = self._running[attempt.id]
        if answer and running.question and running.question.turn == turn:
            running.question = None
            running.answers.put_nowait(answer)
        while not (running.question or running.task.done()):
            running.changed.clear()
            await running.changed.wait()
        return running.question or self._running.pop(attempt.id).task.result()

    async def beat(self) -> None:
        """Return at once, to show that the worker's event loop is not stuck."""

    async def _run(self, attempt: Attempt) -> Episode:
        """Run an episode. Raise InfrastructureError if this node is at fault, so that it moves."""
        try:
            episode = await self._runner.run(attempt)
            if not episode.grade:
                await self._runner.try_sandbox(attempt.task)
        except UserError:
            await self._runner.try_sandbox(attempt.task)
            raise
        finally:
            self._running[attempt.id].changed.set()
        return episode

    async def _ask(self, question: Question) -> Verdict:
        """Hand a question to the driver through `advance`, and wait for the verdict."""
        running = self._running[question.episode]
        running.question = question
        running.changed.set()
        if isinstance(answer := await running.answers.get(), InfrastructureError):
            raise answer
        return answer


class EpisodeWorkers:
    """The driver's pool of episode workers, spread over the nodes that have sandboxes.

    Ray restarts a worker that dies, and its episodes resume from their journals.
    """

    def __init__(
        self,
        config: RolloutConfig,
        mode: Mode,
        nodes: Sequence[Node],
        sampler: Sampler | None,
        reviewer: Reviewer | None = None,
    ) -> None:
        self._reviewer, self._patience = reviewer, config.cluster.heartbeat
        self._workers: dict[Node, list[Any]] = {node: [] for node in nodes}
        self._watchers: list[asyncio.Task[None]] = []
        options = {"max_concurrency": 1_000_000, "max_restarts": -1, "max_task_retries": _RESTARTS}
        # These are held here, as a restarted worker reads them again.
        self._given = ray.put(Bundle.of(config.plugins)), ray.put(sampler)
        self.count = max(config.cluster.episode_workers, len(nodes))
        for node in islice(cycle(nodes), self.count):
            actor: Any = ray.remote(EpisodeWorker).options(**options, **node.placement)
            self._workers[node].append(actor.remote(config, mode, *self._given, bool(reviewer)))

    async def run(self, attempt: Attempt) -> Episode:
        """Run an episode on its task's home node, or else on the next node that works."""
        self._watchers = self._watchers or [
            asyncio.create_task(self._watch(w)) for w in self._all()
        ]
        deadline = None
        while True:
            for node in by_preference(list(self._workers), attempt.task):
                # A group stays on one worker, which grades its equal patches once.
                worker = self._workers[node][derive_seed(attempt.name) % len(self._workers[node])]
                try:
                    return await self._run_on(worker, attempt)
                except RayTaskError:
                    raise  # This is a fault in the code, which would recur on any node.
                except (RayError, InfrastructureError) as error:
                    cause = f"{node.name}: {str(error)[:400]}"
            deadline = deadline or time.monotonic() + self._patience
            if time.monotonic() > deadline:
                raise Interrupted(f"no node can run {attempt.id}. On {cause}")
            await asyncio.sleep(self._patience / 20)

    async def _run_on(self, worker: Any, attempt: Attempt) -> Episode:
        """Run an episode on one worker, and answer its questions with the driver's judge."""
        turn, answer = 0, None
        with own_errors():
            while isinstance(step := await worker.advance.remote(attempt, turn, answer), Question):
                turn, answer = step.turn, await self._review(step)
        return cast(Episode, step)

    async def _watch(self, worker: Any) -> None:
        """Restart the worker whenever it is silent for `cluster.heartbeat` seconds."""
        while True:
            try:
                await asyncio.wait_for(worker.beat.remote(), self._patience)
            except TimeoutError:
                log.warning("an episode worker is silent for cluster.heartbeat: restarting it")
                ray.kill(worker, no_restart=False)
            except RayError:
                pass  # Its episodes find that out themselves.
            await asyncio.sleep(self._patience / 10)

    def _all(self) -> list[Any]:
        return [worker for workers in self._workers.values() for worker in workers]

    async def _review(self, question: Question) -> Answer:
        assert self._reviewer
        try:
            return await self._reviewer(question)
        except InfrastructureError as error:
            return error

    def close(self) -> None:
        """Stop every worker."""
        for task in self._watchers:
            task.cancel()
        for worker in self._all():
            ray.kill(worker)
