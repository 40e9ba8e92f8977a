"""Joining the Ray cluster, and calling on it with a deadline."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import ray
from ray.exceptions import RayError, RayTaskError

from autocompact.config import ClusterConfig, rehearsal
from autocompact.errors import InfrastructureError, Interrupted, UserError
from autocompact.utils.stopping import keeping_sigterm


def join_cluster(cluster: ClusterConfig, gpus: int = 0) -> None:
    """Connect to Ray, which must have so many GPUs.

    Call this before verl is imported, as verl picks its platform then.
    """
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "VLLM_NO_USAGE_STATS": "1"}
    if cluster.device == "cpu":
        variables |= rehearsal.VARIABLES
    os.environ.update(variables)
    if not ray.is_initialized():
        try:
            with keeping_sigterm():
                ray.init("auto", runtime_env={"env_vars": variables})
        except ConnectionError as error:
            raise UserError(f"runtime=ray needs a running Ray cluster: {error}") from None
    present = int(ray.cluster_resources().get("GPU", 0))
    if gpus > present:
        raise UserError(f"the `cluster` keys ask for {gpus} GPUs, and Ray has {present}")


@contextmanager
def own_errors() -> Iterator[None]:
    """Re-raise an actor's UserError or InfrastructureError as it was, without Ray's traceback."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, UserError | InfrastructureError):
            raise error.cause from None
        raise


def in_background[Value](work: Callable[[], Value]) -> Future[Value]:
    """Start `work` on a daemon thread, so that a call that hangs cannot keep the job alive."""
    future: Future[Value] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def within[Value](seconds: float, what: str, work: Callable[[], Value]) -> Value:
    """Return the result of `work`, or raise Interrupted if it times out or Ray reports a fault."""
    try:
        with own_errors():
            return in_background(work).result(min(seconds, threading.TIMEOUT_MAX))
    except RayError as error:
        cause = repr(error.cause) if isinstance(error, RayTaskError) else str(error)
        raise Interrupted(f"{what} failed: {cause[:600]}") from None
    except TimeoutError:
        raise Interrupted(f"{what} did not finish in {seconds:g} s") from None
