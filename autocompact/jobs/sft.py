"""`job=sft`: the cold start, which imitates the corrected episodes."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from msgspec.structs import replace

from autocompact.agent.scaffold import Scaffold
from autocompact.config import Config, EvaluationConfig, PolicyConfig
from autocompact.environments.sandboxes import Sandboxes
from autocompact.episode import FORMAT_VERSION
from autocompact.errors import UserError
from autocompact.jobs import evaluate
from autocompact.jobs.checks import check_installed
from autocompact.jobs.identity import identity, record_run
from autocompact.jobs.lineage import record_lineage
from autocompact.jobs.recipe import Job
from autocompact.jobs.tracking import tracking
from autocompact.jobs.training import export_model, learner_setup
from autocompact.models.formats.load import load_format
from autocompact.models.weights import read_limits
from autocompact.records.examples import find_examples, named_tasks
from autocompact.records.folder import TRAINING, read_manifest
from autocompact.report.results import EXAMPLES, read_results
from autocompact.tasks.load import load_tasks
from autocompact.tasks.task import Task
from autocompact.trainer import sft
from autocompact.trainer.checkpoints import Checkpoints, is_exported, sound_checkpoint
from autocompact.trainer.learner import Learner, LocalLearner
from autocompact.trainer.sft_data import load_sft_data
from autocompact.utils.files import write_json

log = logging.getLogger(__name__)

ARM = "sft"  # The arm of the closing check's episodes.


def run(job: Job, tasks: Sequence[Task]) -> None:
    """Train on `sft.data`, save the model, and measure how often it compacts on unseen tasks."""
    config, folder = job.config, Path(job.config.out)
    chat = load_format(config.policy)
    data = load_sft_data(config.sft, config.policy.model, chat)
    steps = sft.planned_steps(config.sft, data)
    check = plan_check(config, {example.task for example in data.training})
    record_run(config, {TRAINING: identity(config) | {"sft.data": data.hash}})
    record_lineage(config, named_tasks(find_examples(config.sft.data)))
    write_json(folder / EXAMPLES, {"format": FORMAT_VERSION, **data.describe()})
    with tracking(config) as track:
        if not is_exported(folder, steps):
            start = sound_checkpoint(folder)
            with _learner(config) as learner:
                checkpoints = Checkpoints(folder, learner, config.learner, track, start)
                sft.train_sft(config.sft, config.seed, data, learner, checkpoints)
                export_model(config, learner, chat.tokenizer, steps)
        if check:
            evaluate.run(*check)
            [figures] = read_results(folder / "check").arms.values()
            track({"step": steps, **{f"check/{key}": value for key, value in figures.items()}})


@contextmanager
def _learner(config: Config) -> Iterator[Learner]:
    if config.runtime == "local":
        yield LocalLearner.load(learner_setup(config))
        return
    from autocompact.cluster.learner import RayLearner

    with closing(RayLearner(learner_setup(config), config.cluster)) as learner:
        yield learner


def plan_check(config: Config, trained: Collection[str]) -> tuple[Job, list[Task]] | None:
    """Return the job and the tasks of the closing check, or None if there is none.

    The closing check evaluates the trained model on a few unseen tasks. It is planned before
    training, so that a fault in it shows before any GPU time is spent.
    """
    try:
        return _plan(config, trained) if config.sft.check_tasks else None
    except UserError as error:
        raise UserError(f"the closing check (sft.check_tasks=0 skips it): {error}") from error


def _plan(config: Config, trained: Collection[str]) -> tuple[Job, list[Task]] | None:
    agent = config if config.tasks.source else _collection_of(config)
    if agent is None:
        log.warning("no closing check: sft.data is no collection's folder, so set tasks.source")
        return None
    exclude = [*agent.tasks.exclude, *config.tasks.exclude]
    offered = load_tasks(
        replace(agent.tasks, exclude=exclude, limit=None, sample=None, shuffle=True)
    )
    tasks = [task for task in offered if task.id not in trained][: config.sft.check_tasks]
    if not tasks:
        log.warning("no closing check: every task of %s is trained on", agent.tasks.source)
        return None
    positions, _ = read_limits(config.policy.model)
    if positions and agent.context.window > positions:
        agent = replace(agent, context=replace(agent.context, window=positions))
    cluster = config.cluster
    on_vllm = config.runtime == "ray" and cluster.device == "cuda"
    options = config.policy.template_options
    policy = PolicyConfig(
        backend="vllm" if on_vllm else "local",
        model=f"{config.out}/model",
        server_args=config.policy.server_args,
        temperature=agent.policy.temperature,
        top_p=agent.policy.top_p,
        request={"chat_template_kwargs": options} if options else {},
    )
    check = replace(
        agent,
        job="evaluate",
        out=f"{config.out}/check",
        repeats=config.repeats,
        runtime=config.runtime,
        threads=config.threads,
        tasks=replace(agent.tasks, validate=False),
        policy=policy,
        cluster=replace(cluster, sampler_nodes=1, sampler_gpus=cluster.learner_gpus),
        evaluation=EvaluationConfig(budgets=(), gold=False),
        arms={},
        stages={},
    )
    job = Job(check, {ARM: check})
    check_installed([job])
    if check.runtime == "ray":
        from autocompact.cluster.nodes import sandbox_nodes

        sandbox_nodes(check, tasks[0])
    else:
        Sandboxes(check).check(tasks)
    Scaffold(replace(check, policy=replace(config.policy, backend="local"))).check_room(tasks)
    return job, tasks


def _collection_of(config: Config) -> Config | None:
    """Return the settings of the collection that made `sft.data`, or None if that is a file.

    Its tasks, prompts and limits are the ones that the model is taught with.
    """
    run = Path(config.sft.data).expanduser()
    return read_manifest(run).settings() if run.is_dir() else None
