"""Metrics in Weights & Biases, if the recipe names a project."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from autocompact.analysis.summary import READINGS
from autocompact.config import Config
from autocompact.errors import UserError
from autocompact.report.comparison import Comparison
from autocompact.report.exports import arm_rows, flat
from autocompact.utils.files import write_atomically


def start_wandb(config: Config) -> Any:
    """Start the job's W&B run. A resumed job continues the same one."""
    import wandb

    settings, folder = config.wandb, Path(config.out)
    if not (identity := folder / ".wandb-id").exists():
        write_atomically(identity, secrets.token_hex(8).encode())
    try:
        return wandb.init(
            project=settings.project,
            entity=settings.entity,
            name=settings.name or folder.name,
            id=identity.read_text(),
            resume="allow",
            dir=folder,
            config=msgspec.to_builtins(config),
            settings=wandb.Settings(console="off"),
        )
    except wandb.Error as error:
        raise UserError(f"W&B did not start (WANDB_MODE=offline needs no key): {error}") from None


@contextmanager
def tracking(config: Config) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a function that logs a step's metrics to W&B, or does nothing without a project."""
    if not config.wandb.project:
        yield lambda metrics: None
        return
    with start_wandb(config) as run:
        # W&B's own step may not go back, and ours does when a job resumes from a checkpoint.
        run.define_metric("*", step_metric="step")

        def track(metrics: dict[str, Any]) -> None:
            run.log(
                {key: value for key, value in metrics.items() if isinstance(value, int | float)}
            )
            if alarm := metrics.get("alarm"):
                run.alert("autocompact", alarm, wait_duration=6 * 3600)

        yield track


def log_to_wandb(config: Config, comparison: Comparison) -> None:
    """Log an evaluation's table of arms, their figures and their budget curves."""
    import wandb

    headings, *rows = arm_rows(comparison.arms)
    logged: dict[str, Any] = {"arms": wandb.Table(headings, rows)}
    for name, arm in comparison.arms.items():
        logged |= {f"{name}/{key}": v for key, v in flat(arm) if isinstance(v, int | float)}
    if curves := {name: arm["budgets"] for name, arm in comparison.arms.items() if arm["budgets"]}:
        for reading in READINGS:
            xs, ys = (
                [[at[k] for at in curve] for curve in curves.values()] for k in ("usd", reading)
            )
            logged[reading] = wandb.plot.line_series(xs, ys, [*curves], reading, "budget, USD")
    with start_wandb(config) as run:
        run.log(logged)
