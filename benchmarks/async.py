"""The real GRPO loop in simulated time, against the same job in lock step.

An episode takes as many seconds as a recorded run has turns, and an update as long as the mean
episode. The sampler has slots for two batches. Weight syncs take no time.
"""

import asyncio
import random
import selectors
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from autocompact.config import Config, ContextConfig, GrpoConfig, LearnerConfig
from autocompact.episode import FORMAT_VERSION, Call, Episode, Grade, Message, Start, Stop, Usage
from autocompact.models.tokens import Generation, Request
from autocompact.practice.tasks import practice_task
from autocompact.rl.batch import Batch
from autocompact.rollout.runner import Attempt
from autocompact.trainer.checkpoints import Checkpoints
from autocompact.trainer.grpo import Grpo
from benchmarks import Line, line
from benchmarks.recorded import recorded

CASES = {"throughput": 4, "staleness_2": 2, "staleness_1": 1}
_STEPS, _GROUPS, _MEMBERS = 40, 64, 8


class _Clock(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> Any:
        self.now += timeout or 0
        return super().select(0)


class _SimulatedLoop(asyncio.SelectorEventLoop):
    """Waiting takes no real time. Work for a thread is done at once, and takes what it spends."""

    def __init__(self) -> None:
        super().__init__(clock := _Clock())
        self._clock, self.spent = clock, 0.0

    def time(self) -> float:
        return self._clock.now

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        self.spent, done = 0.0, self.create_future()
        result = func(*args)
        self.call_later(self.spent, done.set_result, result)
        return done


class _Cluster:
    """The runtime and its learner."""

    def __init__(self, loop: _SimulatedLoop) -> None:
        self.learner: Any = self
        self._loop, self._version, self.busy = loop, 0, 0.0
        self._slots = asyncio.Semaphore(2 * _GROUPS * _MEMBERS)
        self._turns = [len(run.written) for run in recorded()]

    async def run(self, attempt: Attempt) -> Episode:
        draw = random.Random(attempt.seed)
        async with self._slots:
            reply = Message(
                "assistant", "policy", "", ids=[1], logprobs=[0], versions=[self._version]
            )
            await asyncio.sleep(draw.choice(self._turns))
        start = Start(FORMAT_VERSION, attempt.id, attempt.task.id, "", attempt.member, 0, [])
        call = Call("action", [], 0, "stop", Usage(1, 1), 0, prompt_ids=[0])
        return Episode(start, [reply, call, Stop("submitted"), Grade(draw.random() < 0.4)])

    async def sample(self, request: Request) -> Generation:
        return Generation([1], [0], self._version)

    def update(self, batch: Batch) -> dict[str, float | None]:
        self._loop.spent = fmean(self._turns)
        self.busy += self._loop.spent
        return {}

    async def publish(self, version: int) -> None:
        self._version = version

    def metrics(self) -> dict[str, float | None]:
        return {}

    def save(self, folder: Path) -> None:
        pass

    async def close(self) -> None:
        pass


def simulate(staleness: int, steps: int = _STEPS) -> tuple[float, float, float]:
    """The job's seconds, the learner's idle share, and the greatest staleness."""
    with (
        tempfile.TemporaryDirectory() as out,
        asyncio.Runner(loop_factory=_SimulatedLoop) as runner,
    ):
        grpo = GrpoConfig(steps, group_size=_MEMBERS, batch_size=_GROUPS, max_staleness=staleness)
        config = Config(job="grpo", out=out, grpo=grpo, context=ContextConfig("none"))
        loop: Any = runner.get_loop()
        cluster, tasks = _Cluster(loop), [practice_task("train", n) for n in range(500)]
        checkpoints = Checkpoints(Path(out), cluster.learner, LearnerConfig(), lambda _: None)
        runner.run(Grpo(config, grpo, tasks, cluster, checkpoints).train())
        stalest = max(step["staleness"] for step in checkpoints.progress.metrics)
        return loop.time(), 1 - cluster.busy / loop.time(), stalest


def measure(cases: Sequence[str]) -> Iterator[Line]:
    peer, peer_idle, _ = simulate(0)
    for case in cases:
        seconds, idle, stalest = simulate(CASES[case])
        more = {"learner_idle": idle, "peer_learner_idle": peer_idle, "staleness": stalest}
        yield line(case, seconds, peer, **more, time="simulated")
