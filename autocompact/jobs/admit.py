"""Settles which tasks a run uses, and in which environments. A resumed run keeps to both."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from autocompact.config import Config
from autocompact.environments.sandboxes import Sandboxes
from autocompact.episode import FORMAT_VERSION
from autocompact.errors import UserError
from autocompact.jobs.sections import mode_of
from autocompact.records.folder import Listing, journal_paths
from autocompact.rollout.prepare import Prepared, prepare_all
from autocompact.rollout.validate import Validity, validate_all
from autocompact.tasks.load import is_generated
from autocompact.tasks.task import InlineFiles, Task
from autocompact.utils.files import read_json, write_json

log = logging.getLogger(__name__)


def validates(config: Config) -> bool:
    """Return whether the job validates its tasks. Generated tasks are sound, so they never are."""
    trains = config.job not in ("evaluate", "optimize")
    wanted = trains if config.tasks.validate is None else config.tasks.validate
    return wanted and not is_generated(config.tasks)


def admit(config: Config, tasks: Sequence[Task]) -> list[Task]:
    """Return the tasks that the run uses, once they are validated and have their environments."""
    begun = bool(journal_paths(Path(config.out)))
    if validates(config):
        tasks = _valid(config, tasks, begun)
    if not is_generated(config.tasks):
        _record_environments(config, tasks, begun)
    return list(tasks)


def _valid(config: Config, tasks: Sequence[Task], begun: bool) -> list[Task]:
    """Return the tasks that pass validation. A run that has begun reuses its stored results."""
    path, found = Path(config.out, "validation.json"), list[Validity]()
    if begun and path.exists():
        found = read_json(path, Listing[Validity]).tasks
    else:
        found = where_they_run(config, tasks, _validated)
        write_json(path, Listing(FORMAT_VERSION, found))
    dropped = {each.instance_id: each.reason for each in found if not each.kept}
    if len(dropped) == len(tasks):
        first = f"{tasks[0].id}: {dropped[tasks[0].id]}"
        raise UserError(f"tasks.validate kept no task (see {path}); {first}")
    if dropped:
        log.warning("validation dropped %d of %d tasks: see %s", len(dropped), len(tasks), path)
    return [task for task in tasks if task.id not in dropped]


def _record_environments(config: Config, tasks: Sequence[Task], begun: bool) -> None:
    """Prepare and record each task's environment, and refuse to resume if one has changed."""
    path = Path(config.out, "environments.json")
    found = sorted(where_they_run(config, tasks, _prepared), key=str)
    if failed := [each for each in found if each.error]:
        names = ", ".join(each.instance_id for each in failed)
        raise UserError(f"no environment for {names} (see tasks.exclude): {failed[0].error}")
    stored = read_json(path, Listing[Prepared]).tasks if begun and path.exists() else []
    digests = {each.instance_id: each.digest for each in found}
    # Inline files run on autocompact's own Python, and upgrading that must not strand a run.
    inline = {task.id for task in tasks if isinstance(task.repository, InlineFiles)}
    pinned = [each for each in stored if each.instance_id not in inline]
    if changed := [each.instance_id for each in pinned if digests[each.instance_id] != each.digest]:
        cause = f"the environment of {', '.join(changed)} has changed"
        raise UserError(f"{config.out} cannot be resumed ({cause}): choose a new `out`")
    write_json(path, Listing(FORMAT_VERSION, found))


def where_they_run[Line](
    config: Config, tasks: Sequence[Task], work: Callable[[Config, Sequence[Task]], list[Line]]
) -> list[Line]:
    """Run `work` on the tasks, here or on each task's home node, and return all of its results."""
    if config.runtime == "local":
        return work(config, tasks)

    from autocompact.cluster.nodes import at_home

    return at_home(config, tasks, partial(work, config))


def _validated(config: Config, tasks: Sequence[Task]) -> list[Validity]:
    found: list[Validity] = []
    validate_all(config, Sandboxes(config), tasks, found.append, mode=mode_of(config))
    return found


def _prepared(config: Config, tasks: Sequence[Task]) -> list[Prepared]:
    return list(prepare_all(Sandboxes(config), tasks, config.images.parallel))
