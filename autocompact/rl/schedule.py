"""The schedule: which groups may start and which are trained next.

A token's staleness is the number of updates between the weights that sampled it and the weights
that are trained on it. The schedule keeps that within `grpo.max_staleness`.
"""

from collections.abc import Collection

from msgspec import Struct

from autocompact.config import GrpoConfig
from autocompact.errors import UserError


def total_groups(config: GrpoConfig, tasks: int) -> int | None:
    """Return how many groups the epochs give, or None if `grpo.steps` alone ends the run."""
    return None if config.steps and not config.epochs else (config.epochs or 1) * tasks


def planned_steps(config: GrpoConfig, tasks: int) -> int:
    """Return the run's number of updates, given the number of tasks that are trained on."""
    if not tasks:
        raise UserError(f"grpo.eval_share={config.eval_share:g} leaves no task to train on")
    total = total_groups(config, tasks)
    steps = config.steps or (total or 0) // config.batch_size
    if total is not None and max(steps, 1) * config.batch_size > total:
        raise UserError(
            f"{max(steps, 1)} steps of grpo.batch_size={config.batch_size} need more than the "
            f"{total} groups that the tasks give: raise grpo.epochs, or lower the batch size"
        )
    return steps


class Schedule(Struct):
    """The state of each group. Checkpoints store it, so that every group is trained once.

    Groups are numbered. One below `next_group` that is not pending has been trained or dropped.
    """

    next_group: int = 0
    pending: dict[int, int] = {}  # Each group, and the weight version at its admission.
    dropped: int = 0  # Groups that were lost to errors.

    def admit(self, version: int, capacity: int, total: int | None) -> None:
        """Let new groups start under these weights, until `capacity` groups are pending."""
        while len(self.pending) < capacity and (total is None or self.next_group < total):
            self.pending[self.next_group] = version
            self.next_group += 1

    def choose(
        self, finished: Collection[int], version: int, size: int, staleness: int
    ) -> list[int] | None:
        """Return the oldest `size` finished groups, or None if the learner has to wait.

        It waits if another update would make a slower group too stale. Slow groups are never
        discarded, because they are the ones that compact.
        """
        batch = sorted(finished)[:size]
        rest = sorted(self.pending.keys() - set(batch))
        in_time = all(
            version + 1 + place // size <= self.pending[group] + staleness
            for place, group in enumerate(rest)
        )
        return batch if len(batch) == size and in_time else None
