"""Metrics in Weights & Biases, if the recipe names a project."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from autocompact.config import Config
from autocompact.errors import UserError
from autocompact.files import write_atomically

type Tracker = Callable[[dict[str, Any]], None]


def start_wandb(config: Config) -> Any:
    """A resumed job goes on in the same W&B run."""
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
def tracking(config: Config) -> Iterator[Tracker]:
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
