"""What collection and evaluation share: running a list of episodes, with a progress bar."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack
from functools import partial
from itertools import product
from pathlib import Path

from tqdm import tqdm

from autocompact.agent.review import Question, Reviewer, Verdict
from autocompact.annotation.judge import load_judge
from autocompact.config import Config
from autocompact.episode import Episode
from autocompact.errors import Stopped
from autocompact.jobs.admit import admit
from autocompact.jobs.identity import identity, record_run
from autocompact.jobs.recipe import Job
from autocompact.jobs.sections import mode_of
from autocompact.models.load import load_policy
from autocompact.records.folder import journal_path
from autocompact.records.journal import read_grade
from autocompact.rollout.runner import Attempt, Runner
from autocompact.tasks.task import Task
from autocompact.utils.concurrency import for_each
from autocompact.utils.hashing import derive_seed
from autocompact.utils.stopping import run_loop

log = logging.getLogger(__name__)
type Run = Callable[[Attempt], Awaitable[Episode]]  # A function that runs one episode.

_ERRORS_IN_A_ROW = 32


def begin(job: Job, tasks: Sequence[Task]) -> list[Task]:
    """Record the run's settings, and return the tasks that are admitted to it."""
    identities = {arm: identity(config, tasks) for arm, config in job.arms.items()}
    record_run(job.config, identities, job.arms)
    return admit(job.config, tasks)


def attempts_of(arm: str, config: Config, tasks: Sequence[Task]) -> Iterator[Attempt]:
    """Yield each task's repeats. The seed does not depend on the arm, so that arms are paired."""
    for repeat, task in product(range(config.repeats), tasks):
        yield Attempt(arm, task.id, task, repeat, derive_seed(config.seed, task.id, repeat))


class Attempts:
    """Runs those of a list of episodes that have no final grade yet."""

    def __init__(self, name: str, config: Config, attempts: Iterable[Attempt]) -> None:
        self._name, self._config = name, config
        self._counts = Counter({"resolved": 0, "unresolved": 0, "error": 0})
        self._errors_in_a_row, self._latest_error = 0, ""
        self._may_pass: list[Attempt] = []  # Errors that are tried again at the end.
        self._left: list[Attempt] = []
        for attempt in attempts:
            grade = read_grade(journal_path(Path(config.out), attempt.id))
            if grade and grade.is_final(config.limits.test_seconds):
                self._counts["resolved" if grade.resolved else "unresolved"] += 1
            else:
                self._left.append(attempt)
        self._total = len(self._left) + self._counts.total()

    def run(self, judged: bool = False) -> None:
        """Run the episodes, under the judge if `judged`, and then retry errors that may pass.

        The model loads before the event loop starts, so that Ctrl-C can interrupt the loading.
        """
        if not self._left:
            return
        config, closing = self._config, AsyncExitStack()
        self._judge = load_judge(config) if judged else None
        run, at_once = _start(
            config, self._left[0].task, self._review if self._judge else None, closing
        )
        if self._judge:
            closing.push_async_callback(self._judge.close)
        by_person = bool(self._judge) and config.judge.kind == "terminal"
        bar = tqdm(
            desc=self._name,
            total=self._total,
            initial=self._counts.total(),
            unit="episode",
            miniters=0,
            disable=by_person,
        )

        async def run_all() -> None:
            async with closing:
                work, width = partial(self._run_one, run), 1 if by_person else at_once
                await for_each(self._left, work, width)
                if config.retries and (again := [*self._may_pass]):
                    log.info("trying %d errors again", len(again))
                    self._counts["error"] -= len(again)
                    self._bar.update(-len(again))
                    await for_each(again, work, width)
            if self._counts["error"] == self._total:
                raise Stopped(f"all {self._total} episodes failed. {self._latest_error}")

        with bar as self._bar:
            run_loop(run_all())

    async def _run_one(self, run: Run, attempt: Attempt) -> None:
        """Run and count one episode, and stop the job if too many fail in a row."""
        is_new = not journal_path(Path(self._config.out), attempt.id).exists()
        episode = await run(attempt)
        self._counts[episode.outcome] += 1
        self._show(1)
        if not (failure := episode.failure):
            self._errors_in_a_row = 0
            return
        self._latest_error = f"{attempt.id}: {failure.cause}"
        self._may_pass += [] if failure.final else [attempt]
        # Count only new episodes: earlier errors are retried together, and may well fail together.
        self._errors_in_a_row += is_new
        if self._errors_in_a_row >= _ERRORS_IN_A_ROW:
            raise Stopped(f"{_ERRORS_IN_A_ROW} episodes in a row failed. {self._latest_error}")

    async def _review(self, question: Question) -> Verdict:
        assert self._judge
        verdict = await self._judge(question)
        self._show(0)
        return verdict

    def _show(self, finished: int) -> None:
        words = [f"{outcome}={count}" for outcome, count in self._counts.items()]
        words += [self._judge.progress()] if self._judge else []
        self._bar.set_postfix_str(", ".join(filter(None, words)), refresh=False)
        self._bar.update(finished)


def _start(
    config: Config, task: Task, reviewer: Reviewer | None, closing: AsyncExitStack
) -> tuple[Run, int]:
    """Start the runtime. Return a function that runs an episode, and how many may run at once."""
    mode = mode_of(config)
    if config.runtime == "local":
        policy = load_policy(config)
        closing.push_async_callback(policy.close)
        closing.push_async_callback((runner := Runner(config, policy, reviewer, mode)).close)
        return runner.run, config.concurrency

    from autocompact.cluster.fixed_replicas import FixedReplicas
    from autocompact.cluster.nodes import sandbox_nodes
    from autocompact.cluster.workers import EpisodeWorkers

    nodes = sandbox_nodes(config, task, mode.network)
    sampler = FixedReplicas(config) if config.policy.in_job else None
    if sampler:
        closing.push_async_callback(sampler.close)
    workers = EpisodeWorkers(config, mode, nodes, sampler, reviewer)
    closing.callback(workers.close)
    return workers.run, config.concurrency * workers.count
