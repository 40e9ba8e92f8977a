"""Single tasks outside a job: rolling one out, and continuing an episode from one of its turns."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from autocompact.agent.scaffold import Scaffold
from autocompact.environments.sandboxes import Sandboxes
from autocompact.episode import Episode
from autocompact.errors import UserError
from autocompact.jobs.checks import check_installed, check_recipe
from autocompact.jobs.episodes import Attempts, attempts_of
from autocompact.jobs.identity import identity, record_run
from autocompact.jobs.recipe import load_recipe, load_stored
from autocompact.records.folder import (
    find_episode,
    journal_path,
    locked,
    read_manifest,
)
from autocompact.records.forks import fork_entries
from autocompact.records.journal import read_episode
from autocompact.rollout.runner import Attempt, Origin
from autocompact.tasks.load import load_tasks
from autocompact.utils.files import find
from autocompact.utils.hashing import derive_seed

ARM, ROLLOUT = "replay", "rollout"
_NO_SLICE = {"repos": None, "start": 0, "stop": None, "sample": None, "part": "all"}


def replay(
    run: Path, name: str, turn: int, compact: bool, overrides: Sequence[str]
) -> tuple[Path, list[Episode]]:
    """Continue a stored episode from one of its turns, and return the new folder and episodes.

    The first episode has the parent's seed, unless the overrides change `seed`.
    """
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
        record_run(config, {ARM: identity(config, tasks) | source})
        Attempts(ARM, config, attempts).run()
    return out, [*filter(None, (read_episode(journal_path(out, a.id)) for a in attempts))]


def roll_out(recipe: str, name: str, overrides: Sequence[str], scratch: str) -> list[Episode]:
    """Run one task `repeats` times with the recipe's top-level policy, and with no stages.

    The episodes are stored in `scratch`, unless the overrides name an `out`.
    """
    words = [f"out={json.dumps(scratch)}", *overrides]
    given = load_recipe(find(recipe, "recipes", ".yaml"), words)[-1].config
    job = load_stored(given, given.out, (), given.repeats)
    check_recipe([job])
    check_installed([job])
    config, out = job.config, Path(job.config.out)
    config.evaluation.network = given.evaluation.network
    tasks = load_tasks(replace(config.tasks, ids=[name], **_NO_SLICE))
    Sandboxes(config).check(tasks, config.evaluation.network)
    Scaffold(config).check_room(tasks)
    with locked(out):
        record_run(config, {ROLLOUT: identity(config, tasks)})
        attempts = [*attempts_of(ROLLOUT, config, tasks)]
        Attempts(ROLLOUT, config, attempts).run()
    return [find_episode(out, attempt.id) for attempt in attempts]
