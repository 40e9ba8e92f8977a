"""Commands on a small run and on a large one: seconds, and peak memory.

There is no peer. `peer` is the limit that we set ourselves for `--help`, and for the others the
small run's time, multiplied by how many times larger the large one is.
"""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

from autocompact.episode import FORMAT_VERSION, Start
from autocompact.jobs.identity import identity
from autocompact.jobs.recipe import load_recipe
from autocompact.records.folder import episode_id, journal_path, record_manifest
from autocompact.records.journal import Journal
from autocompact.tasks.load import load_tasks
from autocompact.utils.files import find
from benchmarks import Line, line
from benchmarks.report import Writer, command

CASES = ["help", "resume", "show", "report"]
_SMALL, _LARGE, _HELP_SECONDS = 5000, 50_000, 0.3


def measure(cases: Sequence[str]) -> Iterator[Line]:
    if "help" in cases:
        yield line("help", median(command("--help")[0] for _ in range(5)), _HELP_SECONDS)
    if cases := [case for case in cases if case != "help"]:
        small, large = (_commands(cases, episodes) for episodes in (_SMALL, _LARGE))
        for case, (before, little), (after, much) in zip(cases, small, large, strict=True):
            memory = {"megabytes": much, "small_megabytes": little}
            yield line(case, after, before * _LARGE / _SMALL, episodes=_LARGE, **memory)


def _commands(cases: Sequence[str], episodes: int) -> list[tuple[float, float]]:
    """On a finished evaluation of short episodes. Resuming it writes its summary and report."""
    with tempfile.TemporaryDirectory() as run:
        words = [f"out={run}", "tasks.source=practice", f"repeats={episodes // 200}"]
        words += ["policy={backend: chat, model: none, url: 'http://127.0.0.1:9/v1'}"]
        [job] = load_recipe(find("evaluate", "recipes", ".yaml"), words)
        tasks, writer = load_tasks(job.config.tasks), Writer(turns=(2, 4, 3))
        [(arm, config)] = job.arms.items()
        record_manifest(Path(run), job.config, {arm: identity(config, tasks)}, job.arms)
        for task, repeat in ((task, repeat) for task in tasks for repeat in range(config.repeats)):
            name = episode_id(arm, task.id, repeat)
            start = Start(FORMAT_VERSION, name, task.id, arm, repeat, 0, [])
            writer.write(Journal(journal_path(Path(run), name), start), None)
        resume = "run", "evaluate", *words
        return [command(*resume) if case == "resume" else command(case, run) for case in cases]
