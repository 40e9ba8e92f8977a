"""Joins the Ray cluster. This comes before verl is imported, as verl picks its platform then."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray.exceptions import RayTaskError

from autocompact.config import Config
from autocompact.errors import InfrastructureError, UserError


def join_cluster(config: Config) -> None:
    cluster = config.cluster
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "VLLM_NO_USAGE_STATS": "1"}
    if cluster.device == "cpu":
        plugins = "autocompact.train.cluster.cpu_platform,autocompact.train.cluster.cpu_rollout"
        variables |= {"VERL_PLATFORM": "cpu", "VERL_USE_EXTERNAL_MODULES": plugins}
        variables |= {"DS_ACCELERATOR": "cpu"}
    os.environ.update(variables)
    if not ray.is_initialized():
        try:
            ray.init("auto", runtime_env={"env_vars": variables})
        except ConnectionError as error:
            raise UserError(f"runtime=ray needs a running Ray cluster: {error}") from None
    trains = config.job in ("sft", "grpo")
    needed = cluster.learner_nodes * cluster.learner_gpus if trains else 0
    if config.job != "sft" and config.policy.in_job:
        needed += cluster.sampler_nodes * cluster.sampler_gpus
    present = int(ray.cluster_resources().get("GPU", 0))
    if needed > present:
        raise UserError(f"the `cluster` keys ask for {needed} GPUs, and Ray has {present}")


@contextmanager
def own_errors() -> Iterator[None]:
    """An actor's error as it was raised there, without Ray's traceback in its message."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, UserError | InfrastructureError):
            raise error.cause from None
        raise
