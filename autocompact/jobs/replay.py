"""`autocompact replay`: one episode, continued from one of its turns in a run folder of its own."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from autocompact.episode import Episode
from autocompact.errors import UserError
from autocompact.forks import fork_entries
from autocompact.hashing import derive_seed
from autocompact.jobs.checks import check_installed, check_recipe
from autocompact.jobs.episodes import Attempts
from autocompact.journal import read_episode
from autocompact.recipe import load_stored
from autocompact.runner.folder import (
    find_episode,
    journal_path,
    locked,
    read_manifest,
    record_manifest,
)
from autocompact.runner.identity import identity
from autocompact.runner.runner import Attempt, Origin
from autocompact.tasks.load import load_tasks

ARM = "replay"


def replay(
    run: Path, name: str, turn: int, compact: bool, overrides: Sequence[str]
) -> tuple[Path, list[Episode]]:
    """The new folder, and its episodes. The first has the parent's seeds, unless `seed` is new."""
    manifest, parent = read_manifest(run), find_episode(run, name)
    fork_entries(parent, parent.start, turn - 1)  # Refuses a wrong turn before a model loads.
    stored = manifest.settings(parent.start.arm)
    job = load_stored(stored, str(run / "replays"), overrides)
    check_recipe([job])
    check_installed([job])
    config = job.config
    if not (tasks := [task for task in load_tasks(config.tasks) if task.id == parent.start.task]):
        raise UserError(f"{config.tasks.source} no longer holds the task {parent.start.task}")
    if not any(override.startswith("out=") for override in overrides):
        Path(config.out).mkdir(exist_ok=True)
        config.out = tempfile.mkdtemp(dir=config.out, prefix=f"{parent.start.task}.{turn}.")
    origin, out = Origin(journal_path(run.absolute(), name), turn - 1, compact), Path(config.out)
    seeds = [derive_seed(parent.start.seed, config.seed, n) for n in range(config.repeats)]
    seeds[0] = parent.start.seed if config.seed == stored.seed else seeds[0]
    attempts = [
        Attempt(ARM, tasks[0].id, tasks[0], n, seed, origin) for n, seed in enumerate(seeds)
    ]
    with locked(out):
        source = {"job": "replay", "origin": [name, parent.start.seed, turn, compact]}
        record_manifest(out, config, {ARM: identity(config, tasks) | source})
        Attempts(ARM, config, attempts).run()
    return out, [*filter(None, (read_episode(journal_path(out, a.id)) for a in attempts))]
