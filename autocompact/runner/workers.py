"""Episodes in Ray actors. Their questions come back to the driver, which alone has the judge."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayActorError

from autocompact.agent.review import Question, Reviewer, Verdict
from autocompact.config import Config
from autocompact.episode import Episode
from autocompact.errors import InfrastructureError, UserError
from autocompact.policies.load import load_policy
from autocompact.policies.tokens import Sampler
from autocompact.runner.cluster import own_errors
from autocompact.runner.runner import Attempt, Runner

Answer = Verdict | InfrastructureError


@dataclass
class _Running:
    task: asyncio.Task[Episode]
    question: Question | None = None
    answers: asyncio.Queue[Answer] = field(default_factory=asyncio.Queue)
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class EpisodeWorker:
    def __init__(self, config: Config, sampler: Sampler | None, judged: bool) -> None:
        self._runner = Runner(config, load_policy(config, sampler), self._ask if judged else None)
        self._running: dict[str, _Running] = {}

    async def advance(
        self, attempt: Attempt, turn: int, answer: Answer | None
    ) -> Question | Episode:
        """Runs to the next question. Ray may repeat a call, so an answer names its turn."""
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

    async def _run(self, attempt: Attempt) -> Episode:
        try:
            return await self._runner.run(attempt)
        finally:
            self._running[attempt.id].changed.set()

    async def _ask(self, question: Question) -> Verdict:
        running = self._running[question.episode]
        running.question = question
        running.changed.set()
        if isinstance(answer := await running.answers.get(), InfrastructureError):
            raise answer
        return answer


class EpisodeWorkers:
    """Ray restarts a worker that dies, and its episodes go on from their journals."""

    def __init__(
        self, config: Config, sampler: Sampler | None, reviewer: Reviewer | None = None
    ) -> None:
        actor: Any = ray.remote(EpisodeWorker).options(
            scheduling_strategy="SPREAD",
            num_cpus=1,
            max_concurrency=1_000_000,
            max_restarts=-1,
            max_task_retries=config.retries,
        )
        count, self._reviewer = config.cluster.episode_workers, reviewer
        self._workers = [actor.remote(config, sampler, bool(reviewer)) for _ in range(count)]
        self._homes: dict[str, int] = {}

    async def run(self, attempt: Attempt) -> Episode:
        # A task's attempts stay on one worker, which has its image and grades equal patches once.
        home = self._homes.setdefault(attempt.name, len(self._homes) % len(self._workers))
        turn, answer = 0, None
        while isinstance(step := await self._advance(home, attempt, turn, answer), Question):
            turn, answer = step.turn, await self._review(step)
        return step

    async def _advance(self, home: int, *arguments: object) -> Question | Episode:
        try:
            with own_errors():
                step: Question | Episode = await self._workers[home].advance.remote(*arguments)
        except RayActorError as error:
            raise UserError(f"an episode worker died; submit again to resume: {error}") from None
        return step

    async def _review(self, question: Question) -> Answer:
        assert self._reviewer
        try:
            return await self._reviewer(question)
        except InfrastructureError as error:
            return error

    def close(self) -> None:
        for worker in self._workers:
            ray.kill(worker)
