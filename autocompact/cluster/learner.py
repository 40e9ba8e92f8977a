"""The learner on Ray, as the driver sees it: a verl worker group, called with deadlines."""

import logging
import math
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import remove_placement_group
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup

from autocompact.cluster.connection import within
from autocompact.cluster.learner_worker import LearnerWorker
from autocompact.config import ClusterConfig
from autocompact.errors import UserError
from autocompact.rl.batch import Batch
from autocompact.trainer.learner import NOT_FINITE, LearnerSetup
from autocompact.trainer.packing import Shares
from autocompact.trainer.route import Route

log = logging.getLogger(__name__)

_PLACING_SECONDS = 900


class RayLearner:
    """A learner whose ranks are Ray actors. Each rank is a `LearnerWorker`."""

    def __init__(self, setup: LearnerSetup, cluster: ClusterConfig) -> None:
        self._setup, self._cluster = setup, cluster
        self._lock = threading.RLock()  # All ranks must get their calls in one order.
        self.is_ahead = True  # It has weights that the replicas have not been sent.
        self._pool = RayResourcePool(
            [cluster.learner_gpus] * cluster.learner_nodes, max_colocate_count=1
        )
        worker = RayClassWithInitArgs(ray.remote(LearnerWorker), setup, cluster)
        place = partial(RayWorkerGroup, self._pool, worker, device_name=cluster.device)
        what = f"finding {cluster.learner_nodes} nodes with {cluster.learner_gpus} free GPUs each"
        self.workers = within(min(cluster.timeout, _PLACING_SECONDS), what, place)
        routes = self._call("start")
        for description in sorted({route.description for route in routes}):
            log.info("update: %s", description)
        self._route: Route = routes[0]

    def update(self, batch: Batch) -> dict[str, float | None]:
        """Share the batch out among the ranks, and have them take one optimizer step together."""
        with self._lock:
            self.is_ahead = True
            result: dict[str, float | None] = self._call("update", *self._shared_out(batch))[0]
        if not 0 <= (result["grad_norm"] or 0) < math.inf:
            raise UserError(NOT_FINITE)
        return result

    def loss(self, batch: Batch) -> float:
        """Return the sum of the ranks' losses."""
        return float(sum(self._call("loss", *self._shared_out(batch))))

    def save(self, folder: Path) -> None:
        """Have each rank write its shard of the checkpoint."""
        self._call("save", folder)

    def restore(self, folder: Path) -> None:
        """Have each rank load its slice of the checkpoint."""
        self._call("restore", folder)

    def export(self, folder: Path) -> None:
        """Gather the weights, and have rank 0 save them for transformers."""
        self._call("export", folder)

    def connect(self, transport: Any) -> None:
        """Give each rank a new transport for sending weights to the replicas."""
        self._call("connect", transport, seconds=self._cluster.heartbeat)

    def send(self, sync: Callable[[], object], to_all: bool) -> bool:
        """Run a weight sync, and return whether it ran.

        New weights go to all replicas or to none, so a sync to only some is refused while the
        learner is ahead.
        """
        with self._lock:
            if self.is_ahead and not to_all:
                return False
            within(self._cluster.timeout, "the weight sync", sync)
            self.is_ahead = False
        return True

    def close(self) -> None:
        """Free the GPUs for a later stage."""
        for group in self._pool.pgs:
            remove_placement_group(group)

    def _shared_out(self, batch: Batch) -> tuple[Shares, list[Batch]]:
        """Return each rank's micro-batches, and for each rank the batch's settings alone."""
        ranks = self.workers.world_size
        shares = self._route.share_out(batch, self._setup.config.micro_batch_tokens, ranks)
        return shares, [replace(batch, samples=[])] * ranks

    def _call(self, method: str, *arguments: object, seconds: float | None = None) -> Any:
        """Call a method on every rank with a deadline, and return their results."""
        work = partial(getattr(self.workers, method), *arguments)
        with self._lock:
            return within(seconds or self._cluster.timeout, f"the learner's {method}", work)
