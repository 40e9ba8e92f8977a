"""Pulls or builds the environments of many tasks, ahead of their episodes."""

from collections.abc import Callable, Iterator, Sequence
from multiprocessing.pool import ThreadPool

from msgspec import Struct
from tqdm import tqdm

from autocompact.environments.sandboxes import Sandboxes
from autocompact.errors import InfrastructureError, Unavailable, UserError
from autocompact.tasks.task import Task, image_of
from autocompact.utils.stopping import check_cancelled

_FAILURES_IN_A_ROW = 20


class Prepared(Struct, omit_defaults=True):
    """The outcome of preparing one task's environment: its image and digest, or an error."""

    instance_id: str
    image: str | None = None
    digest: str | None = None
    error: str | None = None


def prepare_all(sandboxes: Sandboxes, tasks: Sequence[Task], parallel: int) -> Iterator[Prepared]:
    """Prepare the tasks' environments in parallel, and yield each outcome as it finishes.

    A fault that is not one task's own stops them all, and so do many failures in a row.
    """

    def prepare(task: Task) -> Prepared:
        image = image_of(task.repository)
        name = image.name if image else None
        try:
            return Prepared(task.id, name, sandboxes.prepare(task).digest)
        except Unavailable as error:
            return Prepared(task.id, name, error=str(error))
        except InfrastructureError as error:
            raise UserError(f"{task.id}: {error}") from error

    failures = 0
    # Unlike an executor's threads, these do not hold up Ctrl-C while they wait out a pull limit.
    with ThreadPool(parallel) as pool:
        finished = pool.imap_unordered(prepare, tasks)
        for prepared in tqdm(finished, "environments", len(tasks), unit="task", delay=1):
            check_cancelled()
            failures = failures + 1 if prepared.error else 0
            yield prepared
            if failures >= _FAILURES_IN_A_ROW:
                raise UserError(f"{failures} environments in a row failed: {prepared.error}")


def available(
    sandboxes: Sandboxes, tasks: Sequence[Task], parallel: int, report: Callable[[str, str], None]
) -> list[Task]:
    """Return the tasks whose environments could be prepared.

    `report` is given the id and the error of each other task.
    """
    failed = set()
    for prepared in prepare_all(sandboxes, tasks, parallel):
        if prepared.error:
            failed.add(prepared.instance_id)
            report(prepared.instance_id, prepared.error)
    return [task for task in tasks if task.id not in failed]
