"""`job=grpo`: reinforcement learning on the tasks' outcomes.

`run` settles the tasks, finds the checkpoint to resume from, and starts a runtime, which holds the
sampler and the learner. It hands these to the loop in `trainer/grpo.py`, whose docstring walks
through one step, and saves the model when the loop ends.
"""

import json
from collections.abc import Sequence
from pathlib import Path

from autocompact.config import Config
from autocompact.errors import UserError
from autocompact.jobs.admit import admit
from autocompact.jobs.identity import identity, record_run
from autocompact.jobs.lineage import record_lineage
from autocompact.jobs.recipe import Job
from autocompact.jobs.sections import mode_of
from autocompact.jobs.tracking import tracking
from autocompact.jobs.training import export_model, learner_setup
from autocompact.models.formats.load import load_format
from autocompact.models.weights import check_window
from autocompact.records.folder import TRAINING, read_manifest
from autocompact.rl.schedule import planned_steps
from autocompact.tasks.load import content_hash, split_for_grpo
from autocompact.tasks.task import Task
from autocompact.trainer.checkpoints import (
    Checkpoints,
    is_exported,
    saved_checkpoints,
    sound_checkpoint,
)
from autocompact.trainer.grpo import Grpo
from autocompact.trainer.runtime import LocalRuntime, Runtime
from autocompact.utils.files import whole_lines
from autocompact.utils.stopping import run_loop


def run(job: Job, tasks: Sequence[Task]) -> None:
    """Train from the latest checkpoint to the planned length, and save the model."""
    config, folder, settings = job.config, Path(job.config.out), job.config.grpo
    _check_not_shorter(config, tasks)
    record_run(config, {TRAINING: identity(config, tasks)})
    tasks = admit(config, tasks)
    trained, _ = split_for_grpo(tasks, config.tasks, settings.eval_share)
    record_lineage(config, (task.id for task in trained), filter(None, map(content_hash, trained)))
    steps = planned_steps(settings, len(trained))
    length = f"{steps}, {settings.max_tokens} tokens" if settings.max_tokens else steps
    if is_exported(folder, length):
        return
    _check_not_shorter(config, tasks)  # Validation may have left fewer tasks.
    start = sound_checkpoint(folder)

    async def train(runtime: Runtime) -> None:
        try:
            checkpoints = Checkpoints(folder, runtime.learner, config.learner, track, start)
            await Grpo(config, settings, tasks, runtime, checkpoints).train()
            export_model(config, runtime.learner, load_format(config.policy).tokenizer, length)
        finally:
            await runtime.close()

    with tracking(config) as track:
        run_loop(train(start_runtime(config, tasks)))


def start_runtime(config: Config, tasks: Sequence[Task]) -> Runtime:
    """Start the sampler, the learner and the episodes' workers, in this process or on Ray."""
    check_window(config.policy.model, config.context.window)
    if config.runtime == "local":
        return LocalRuntime(config, learner_setup(config), mode_of(config))
    from autocompact.cluster.runtime import RayRuntime

    return RayRuntime(config, learner_setup(config), mode_of(config), tasks[0])


def _check_not_shorter(config: Config, tasks: Sequence[Task]) -> None:
    """Refuse a length that the run has passed, as its weights cannot go back."""
    run, settings = Path(config.out), config.grpo
    if not (run / "manifest.json").exists() or read_manifest(run).config["job"] != "grpo":
        return
    lines = [json.loads(line) for line in whole_lines(run / "metrics.jsonl")]
    saved = max((int(folder.name) for folder in saved_checkpoints(run)), default=0)
    done = max([saved, *(line["step"] for line in lines if (run / "model").exists())])
    spent = sum(line.get("tokens", 0) for line in lines if line["step"] < done)
    trained, _ = split_for_grpo(tasks, config.tasks, settings.eval_share)
    planned = planned_steps(settings, len(trained))
    if done > planned or (settings.max_tokens and spent >= settings.max_tokens):
        key = f"steps={planned}" if done > planned else f"max_tokens={settings.max_tokens}"
        raise UserError(
            f"{run} is at step {done}, past grpo.{key}: `autocompact export` makes a model of an "
            "earlier checkpoint"
        )
