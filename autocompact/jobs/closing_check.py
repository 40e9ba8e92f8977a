"""SFT's closing check: how often the trained model compacts, on tasks that it never saw."""

import logging
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from autocompact.agent.scaffold import Scaffold
from autocompact.config import Config, EvaluationConfig, PolicyConfig
from autocompact.environments.sandboxes import Sandboxes
from autocompact.errors import UserError
from autocompact.jobs.checks import check_installed
from autocompact.jobs.recipe import Job
from autocompact.models.weights import read_limits
from autocompact.records.folder import read_manifest
from autocompact.tasks.load import load_tasks
from autocompact.tasks.task import Task

log = logging.getLogger(__name__)

ARM = "sft"


def plan_check(config: Config, trained: Collection[str]) -> tuple[Job, list[Task]] | None:
    """Before training, so that a fault in it shows before any GPU time is spent."""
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
    """Its tasks, prompts and limits are the ones that the model was taught in."""
    run = Path(config.sft.data).expanduser()
    return read_manifest(run).settings() if run.is_dir() else None
