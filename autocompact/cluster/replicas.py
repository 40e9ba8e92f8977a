"""The vLLM replicas of a GRPO run: syncing their weights, and replacing those that die.

There are two kinds of replicas on purpose. These serve GRPO's changing weights, under verl. Those
in `fixed_replicas.py` serve fixed weights with any back end, and need no verl.
"""

import asyncio
import itertools
import logging
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import remove_placement_group
from verl.checkpoint_engine import CheckpointEngineManager
from verl.utils.config import omega_conf_to_dataclass

from autocompact.cluster.connection import in_background, within
from autocompact.cluster.learner import RayLearner
from autocompact.cluster.sampler import verl_config
from autocompact.cluster.vllm_server import VllmManager
from autocompact.config import RolloutConfig
from autocompact.errors import Interrupted

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_SYNC_TRIES = 3


class ReplicaPool:
    """Starts the replicas, sends them the learner's weights, and replaces any that die.

    A replica starts with dummy weights, so it gets requests only after its first sync.
    """

    def __init__(self, config: RolloutConfig, learner: RayLearner) -> None:
        settings = verl_config(config)
        self._cluster, self._learner = config.cluster, learner
        self._transport = omega_conf_to_dataclass(
            settings.actor_rollout_ref.rollout.checkpoint_engine
        )
        learner.connect(self._transport)
        start = partial(VllmManager.create, config=settings)
        self._manager = within(self._cluster.timeout, "starting the replicas", start)
        self._balancer, self.client = self._manager.global_load_balancer, self._manager.get_client()
        self.replicas: list[Any] = list(self._manager.get_replicas())
        self._unsynced = set(self.replicas)
        self._ranks = itertools.count(len(self.replicas))
        self._starting: set[asyncio.Task[None]] = set()
        self._syncing, self._version = asyncio.Lock(), 0
        self._idle: list[float] = []
        self._size = len(self.replicas)
        asked = [replica.server_handle.kv_tokens.remote() for replica in self.replicas]
        self.kv_tokens: int = sum(
            within(self._cluster.heartbeat, "a replica", partial(ray.get, asked))
        )

    async def publish(self, version: int) -> None:
        """Send the learner's weights to every replica, and try again if one dies meanwhile."""
        async with self._syncing:
            for _ in range(_SYNC_TRIES):
                await self._wait_for_any()
                if await self._sync(list(self.replicas), version, to_all=True):
                    self._version = version
                    return
        raise Interrupted(f"a replica died in each of {_SYNC_TRIES} weight syncs in a row")

    async def watch(self) -> None:
        """Keep replacing dead replicas, syncing new ones, and measuring how many are idle.

        Start it after the first `publish`. It runs until it is cancelled.
        """
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if self._syncing.locked():
                self._idle.append(1.0)
                continue
            async with self._syncing:
                await self._retire_dead()
                if self._unsynced and not self._learner.is_ahead:
                    await self._sync(list(self._unsynced), self._version, to_all=False)
            loads = (await self._route("get_status"))["servers"].values()
            self._idle.append(1 - sum(map(bool, loads)) / self._size)

    def idle_share(self) -> float | None:
        """Return the mean share of idle replicas since the last call, or None if unmeasured."""
        polls, self._idle = self._idle, []
        return sum(polls) / len(polls) if polls else None

    def close(self) -> None:
        """Stop every replica, and free its GPUs."""
        for task in self._starting:
            task.cancel()
        for replica in self.replicas:
            _remove(replica)

    async def _sync(self, replicas: Sequence[Any], version: int, to_all: bool) -> bool:
        """Sync these replicas and route requests to them. Return False if one died meanwhile."""
        try:
            sent = await self._send(replicas, version, to_all)
        except Interrupted:
            if not await self._retire_dead():
                raise
            # The others may hold half of the weights, or wait for the dead one for ever.
            for replica in set(replicas) & set(self.replicas):
                await self._retire(replica, "another replica died in its weight sync")
            await asyncio.to_thread(self._learner.connect, self._transport)
            return False
        if sent:
            joining = self._unsynced & set(replicas)
            await self._route("add_servers", {r.server_address: r.server_handle for r in joining})
            self._unsynced -= joining
        return True

    async def _send(self, replicas: Sequence[Any], version: int, to_all: bool) -> bool:
        """Sync these replicas. Return False if they must wait for the next sync of all replicas."""

        def sync() -> None:
            manager = CheckpointEngineManager(self._transport, self._learner.workers, [*replicas])
            with closing(manager):  # It holds a thread and an event loop.
                manager.update_weights(version)

        guards = [asyncio.create_task(self._break_sync_on_death(each)) for each in replicas]
        try:
            return await asyncio.to_thread(self._learner.send, sync, to_all)
        finally:
            for guard in guards:
                guard.cancel()

    async def _break_sync_on_death(self, replica: Any) -> None:
        """Kill a replica's actors once its engine is dead, as they would wait for it for ever."""
        with suppress(RayError):
            while await replica.server_handle.kv_tokens.remote():
                await asyncio.sleep(_POLL_SECONDS)
        _kill_actors(replica)

    async def _wait_for_any(self) -> None:
        """Wait until there is at least one replica, and none is dead."""
        deadline = asyncio.get_running_loop().time() + self._cluster.timeout
        while await self._retire_dead() or not self.replicas:
            if asyncio.get_running_loop().time() > deadline:
                raise Interrupted("all replicas have died, and no new one starts")
            await asyncio.sleep(_POLL_SECONDS)

    async def _retire_dead(self) -> bool:
        """Retire each dead replica, and return whether there was one."""
        replicas = list(self.replicas)
        async with asyncio.TaskGroup() as group:
            checks = [group.create_task(self._fault(replica)) for replica in replicas]
        faults = [check.result() for check in checks]
        for replica, fault in zip(replicas, faults, strict=True):
            if fault:
                await self._retire(replica, fault)
        return any(faults)

    async def _fault(self, replica: Any) -> str | None:
        """Return why a replica counts as dead, or None if it is alive."""
        try:
            async with asyncio.timeout(self._cluster.heartbeat):
                await asyncio.gather(*(worker.__ray_ready__.remote() for worker in replica.workers))
                alive = await replica.server_handle.kv_tokens.remote()
        except (RayError, TimeoutError) as error:
            return type(error).__name__
        return None if alive else "its engine died"

    async def _retire(self, replica: Any, cause: str) -> None:
        """Take a replica out of service, and start its replacement in the background."""
        log.warning("replica %d is lost (%s): starting another", replica.replica_rank, cause)
        self.replicas.remove(replica)
        self._unsynced.discard(replica)
        await self._route("remove_servers", [replica.server_address])
        _remove(replica)
        self._starting.add(task := asyncio.create_task(self._replace(replica)))
        task.add_done_callback(self._starting.discard)

    async def _replace(self, old: Any) -> None:
        """Start a replica in place of `old`, backing off between tries, as GPUs may be gone."""
        for attempt in itertools.count():
            await asyncio.sleep(min(2**attempt, 600))
            replica = type(old)(next(self._ranks), old.config, old.model_config, old.gpus_per_node)
            try:
                async with asyncio.timeout(self._cluster.timeout):
                    await asyncio.wrap_future(in_background(partial(_launch, replica)))
            except (RayError, ValueError, TimeoutError) as error:  # ValueError: too few free GPUs.
                log.warning("a new replica did not start: %s", str(error)[-300:])
                _remove(replica)
            else:
                self.replicas.append(replica)
                self._unsynced.add(replica)
                return

    async def _route(self, method: str, *arguments: object) -> Any:
        """Call a method of verl's router, with a deadline."""
        answer = partial(ray.get, getattr(self._balancer, method).remote(*arguments))
        return await asyncio.to_thread(within, self._cluster.heartbeat, "verl's router", answer)


def _launch(replica: Any) -> None:
    asyncio.run(replica.init_standalone())  # It blocks its event loop.


def _kill_actors(replica: Any) -> None:
    for actor in (*replica.servers, *replica.workers):
        ray.kill(actor)


def _remove(replica: Any) -> None:
    _kill_actors(replica)
    for group in (replica.resource_pool and replica.resource_pool.pgs) or ():
        remove_placement_group(group)
