"""Which groups may start and which are trained next, so that staleness stays bounded."""

from collections.abc import Collection

from msgspec import Struct

from autocompact.config import GrpoConfig
from autocompact.errors import UserError


def total_groups(config: GrpoConfig, tasks: int) -> int | None:
    return None if config.steps and not config.epochs else (config.epochs or 1) * tasks


def planned_steps(config: GrpoConfig, tasks: int) -> int:
    """`tasks` counts those that are trained on."""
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
    """Groups are numbered. One below `next_group` that is not pending is done for good."""

    next_group: int = 0
    pending: dict[int, int] = {}  # Each group, and the weight version at its admission.
    dropped: int = 0

    def admit(self, version: int, capacity: int, total: int | None) -> None:
        while len(self.pending) < capacity and (total is None or self.next_group < total):
            self.pending[self.next_group] = version
            self.next_group += 1

    def choose(
        self, finished: Collection[int], version: int, size: int, staleness: int
    ) -> list[int] | None:
        """The oldest finished groups, unless taking them would make a slower one too stale.

        Slow groups are waited for, never discarded: they are the ones that compact.
        """
        batch = sorted(finished)[:size]
        rest = sorted(self.pending.keys() - set(batch))
        in_time = all(
            version + 1 + place // size <= self.pending[group] + staleness
            for place, group in enumerate(rest)
        )
        return batch if len(batch) == size and in_time else None
