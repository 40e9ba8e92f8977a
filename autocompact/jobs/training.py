"""The jobs that change weights: SFT, GRPO, and the making of the practice base model."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from autocompact.config import Config
from autocompact.data.examples import find_examples, named_tasks
from autocompact.episode import FORMAT_VERSION
from autocompact.errors import UserError
from autocompact.files import whole_lines, write_json
from autocompact.formats.load import load_format
from autocompact.jobs.closing_check import plan_check
from autocompact.jobs.episodes import run_episodes
from autocompact.lineage import record_lineage
from autocompact.models import load_model
from autocompact.practice.pretrain import pretrain
from autocompact.report.results import EXAMPLES, read_results
from autocompact.runner.admit import admit
from autocompact.runner.folder import read_manifest, record_manifest
from autocompact.runner.identity import identity
from autocompact.tasks.load import content_hash, split_for_grpo
from autocompact.tasks.task import Task
from autocompact.tracking import Tracker, tracking
from autocompact.train import grpo, sft
from autocompact.train.checkpoints import Checkpoints, export_model
from autocompact.train.learner import Learner, LocalLearner
from autocompact.train.ledger import planned_steps
from autocompact.train.resuming import is_exported, saved_checkpoints, sound_checkpoint
from autocompact.train.runtime import LocalRuntime, Runtime
from autocompact.train.sft_data import load_sft_data


def run_sft(config: Config) -> None:
    chat = load_format(config.policy)
    data = load_sft_data(config, chat)
    run, steps = Path(config.out), sft.planned_steps(config.sft, data)
    check = plan_check(config, {example.task for example in data.training})
    record_manifest(run, config, {grpo.ARM: identity(config) | {"sft.data": data.hash}})
    record_lineage(config, named_tasks(find_examples(config.sft.data)))
    write_json(run / EXAMPLES, {"format": FORMAT_VERSION, **data.describe()})
    with tracking(config) as track:
        if not is_exported(run, steps):
            start = sound_checkpoint(run)
            with _learner(config) as learner:
                checkpoints = Checkpoints(run, learner, config.learner, track, start)
                sft.train_sft(config, data, learner, checkpoints)
                export_model(config, learner, chat.tokenizer, steps)
        if check:
            (run / "check").mkdir(exist_ok=True)
            run_episodes(*check)
            [figures] = read_results(run / "check").arms.values()
            track({"step": steps, **{f"check/{key}": value for key, value in figures.items()}})


@contextmanager
def _learner(config: Config) -> Iterator[Learner]:
    if config.runtime == "local":
        yield LocalLearner(load_model(config, "learner"), config.learner, config.seed)
        return

    from autocompact.train.cluster.learner import RayLearner

    with closing(RayLearner(config)) as learner:
        yield learner


def run_grpo(config: Config, tasks: Sequence[Task]) -> None:
    _check_not_shorter(config, tasks)
    _record(config, tasks)
    tasks = admit(config, tasks)
    trained, _ = split_for_grpo(tasks, config)
    record_lineage(config, (task.id for task in trained), filter(None, map(content_hash, trained)))
    run, steps = Path(config.out), planned_steps(config.grpo, len(trained))
    length = f"{steps}, {most} tokens" if (most := config.grpo.max_tokens) else steps
    if is_exported(run, length):
        return
    _check_not_shorter(config, tasks)  # Validation may have left fewer tasks.
    start = sound_checkpoint(run)

    async def train(runtime: Runtime, track: Tracker) -> None:
        try:
            checkpoints = Checkpoints(run, runtime.learner, config.learner, track, start)
            await grpo.Grpo(config, tasks, runtime, checkpoints).train()
            export_model(config, runtime.learner, load_format(config.policy).tokenizer, length)
        finally:
            await runtime.close()

    with tracking(config) as track:
        asyncio.run(train(start_runtime(config, tasks), track))


def _check_not_shorter(config: Config, tasks: Sequence[Task]) -> None:
    """Refuse a length that the run has passed, as its weights cannot go back."""
    run, settings = Path(config.out), config.grpo
    if not (run / "manifest.json").exists() or read_manifest(run).config["job"] != "grpo":
        return
    lines = [json.loads(line) for line in whole_lines(run / "metrics.jsonl")]
    saved = max((int(folder.name) for folder in saved_checkpoints(run)), default=0)
    done = max([saved, *(line["step"] for line in lines if (run / "model").exists())])
    spent = sum(line.get("tokens", 0) for line in lines if line["step"] < done)
    planned = planned_steps(settings, len(split_for_grpo(tasks, config)[0]))
    if done > planned or (settings.max_tokens and spent >= settings.max_tokens):
        key = f"steps={planned}" if done > planned else f"max_tokens={settings.max_tokens}"
        raise UserError(
            f"{run} is at step {done}, past grpo.{key}: `autocompact export` makes a model of an "
            "earlier checkpoint"
        )


def start_runtime(config: Config, tasks: Sequence[Task]) -> Runtime:
    if config.runtime == "local":
        return LocalRuntime(config)

    from autocompact.train.cluster.runtime import RayRuntime

    return RayRuntime(config, tasks)


def run_pretrain(config: Config) -> None:
    _record(config)
    if not is_exported(Path(config.out), config.pretrain.steps):
        learner, chat = pretrain(config)
        export_model(config, learner, chat.tokenizer, config.pretrain.steps)


def _record(config: Config, tasks: Sequence[Task] = ()) -> None:
    record_manifest(Path(config.out), config, {grpo.ARM: identity(config, tasks)})
