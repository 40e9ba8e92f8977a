"""Refuses a recipe that would train and evaluate on the same task."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from autocompact.config import Config, PolicyConfig, TasksConfig
from autocompact.errors import UserError
from autocompact.jobs.lineage import read_lineage
from autocompact.records.examples import find_examples, named_tasks
from autocompact.tasks.load import content_hash, held_out_sets, listed, load_tasks, refuse_overlap
from autocompact.tasks.task import Task

type Named = tuple[str, list[Task]]

# SWE-bench Verified's repositories. That set is downloaded only if an example names one of them.
_VERIFIED = re.compile(
    r"(astropy__astropy|django__django|matplotlib__matplotlib|mwaskom__seaborn|pallets__flask"
    r"|psf__requests|pydata__xarray|pylint-dev__pylint|pytest-dev__pytest|sphinx-doc__sphinx"
    r"|scikit-learn__scikit-learn|sympy__sympy)-\d+"
)
_LIFT = "tasks.allow_overlap=true lifts this check"


def keep_apart(jobs: Sequence[tuple[Config, list[Task]]]) -> None:
    """Check each job that learns against the recipe's evaluations and the held-out sets."""
    evaluated = [(config.tasks.source, tasks) for config, tasks in jobs if not _learns(config)]
    coming = {Path(config.out) for config, _ in jobs}  # Their own tasks are checked.
    for config, tasks in jobs:
        if config.tasks.allow_overlap or not _learns(config):
            continue
        if config.job == "sft" and Path(config.sft.data) not in coming:
            _check_examples(config, evaluated)
        for name, held_out in (*evaluated, *held_out_sets(config.tasks)) if tasks else ():
            refuse_overlap(tasks, held_out, name)


def check_unseen(config: Config, policy: PolicyConfig, tasks: Sequence[Task]) -> None:
    """Check an evaluation against what its model was trained on in earlier jobs."""
    if config.job != "evaluate" or config.tasks.allow_overlap:
        return
    lineage = read_lineage(policy)
    if seen := [
        task.id
        for task in tasks
        if task.id.lower() in lineage.tasks or content_hash(task) in lineage.contents
    ]:
        raise UserError(
            f"{policy.model} was trained on {len(seen)} of the tasks to be evaluated: "
            f"{listed(seen)}. List them in tasks.exclude; {_LIFT}"
        )


def _learns(config: Config) -> bool:
    """Return whether the job trains on its tasks, or makes training data from them."""
    return config.job != "evaluate" or config.evaluation.pairs


def _check_examples(config: Config, evaluated: Sequence[Named]) -> None:
    """Refuse SFT examples that come from an evaluated or held-out task."""
    names: set[str] = set()
    with suppress(UserError):  # The job itself reports a file that it cannot read.
        names = named_tasks(find_examples(config.sft.data))
    for source, tasks in (*evaluated, *_held_out(config, names)):
        if shared := [task.id for task in tasks if task.id.lower() in names]:
            raise UserError(
                f"sft.data shares {len(shared)} tasks with the evaluation set {source}: "
                f"{listed(shared)}. Remove their rows; {_LIFT}"
            )


def _held_out(config: Config, names: Collection[str]) -> Iterator[Named]:
    """Yield the held-out sets against which examples of these tasks must be checked."""
    suspects = [name for name in names if _VERIFIED.fullmatch(name)]
    for source in dict.fromkeys([*config.tasks.held_out, *["swe_bench_verified"] * bool(suspects)]):
        try:
            yield source, load_tasks(TasksConfig(source=source))
        except UserError as error:
            raise UserError(
                f"sft.data may share tasks with the evaluation set {source} "
                f"({listed(suspects or names)}), but {error}; {_LIFT}"
            ) from error
