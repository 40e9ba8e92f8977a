"""The jobs that change weights: SFT, GRPO, and the making of the practice base model."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from autocompact.config import Config
from autocompact.errors import UserError
from autocompact.formats.load import load_format
from autocompact.models import load_model
from autocompact.practice.pretrain import pretrain
from autocompact.runner.admit import admit
from autocompact.runner.folder import read_episodes, record_manifest
from autocompact.runner.identity import identity
from autocompact.tasks.task import Task
from autocompact.train import grpo, sft
from autocompact.train.checkpoints import Checkpoints, export_model, is_exported
from autocompact.train.learner import Learner, LocalLearner
from autocompact.train.ledger import planned_steps
from autocompact.train.runtime import LocalRuntime, Runtime


def run_sft(config: Config) -> None:
    chat = load_format(config.policy)
    rows = sft.examples(read_episodes(Path(config.sft.data)), chat)
    if not rows:
        raise UserError(f"sft.data: {config.sft.data} holds no reply that can be trained on")
    run, steps = Path(config.out), sft.planned_steps(config.sft, rows)
    _record(config)
    if not _begin(config, steps):
        return
    learner: Learner
    with ExitStack() as stack:
        if config.runtime == "ray":
            from autocompact.train.cluster.learner import RayLearner

            learner = RayLearner(config)
            stack.callback(learner.close)
        else:
            learner = LocalLearner(load_model(config, "learner"), config.learner)
        sft.train_sft(
            config, rows, learner, Checkpoints(run, learner, config.learner.checkpoint_every)
        )
        export_model(run, learner, chat.tokenizer, steps)


def run_grpo(config: Config, tasks: Sequence[Task]) -> None:
    _record(config, tasks)
    tasks = admit(config, tasks)
    run, steps = Path(config.out), planned_steps(config.grpo, len(tasks))
    if not _begin(config, steps):
        return
    runtime: Runtime
    if config.runtime == "ray":
        from autocompact.train.cluster.runtime import RayRuntime

        runtime = RayRuntime(config)
    else:
        runtime = LocalRuntime(config)

    async def train() -> None:
        try:
            checkpoints = Checkpoints(run, runtime.learner, config.learner.checkpoint_every)
            await grpo.Grpo(config, tasks, runtime, checkpoints).train()
            export_model(run, runtime.learner, load_format(config.policy).tokenizer, steps)
        finally:
            await runtime.close()

    asyncio.run(train())


def run_pretrain(config: Config) -> None:
    _record(config)
    if _begin(config, config.pretrain.steps):
        learner, chat = pretrain(config)
        export_model(Path(config.out), learner, chat.tokenizer, config.pretrain.steps)


def _record(config: Config, tasks: Sequence[Task] = ()) -> None:
    record_manifest(Path(config.out), config, {grpo.ARM: identity(config, tasks)})


def _begin(config: Config, steps: int) -> bool:
    """False if the job is already done."""
    if is_exported(Path(config.out), steps):
        return False
    if config.runtime == "ray":
        from autocompact.train.cluster.start import join_cluster

        join_cluster(config)
    return True
