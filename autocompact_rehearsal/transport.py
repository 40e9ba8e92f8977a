"""Sends weights through Ray's object store, which takes NCCL's place in a rehearsal."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

from ray.util.queue import Queue
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry


@CheckpointEngineRegistry.register("object_store")
class ObjectStoreTransport(CheckpointEngine):  # type: ignore[misc]
    """A verl checkpoint engine that sends the weights through a Ray queue.

    The first learner rank owns the queue, and puts one copy in it for each receiver.
    """

    def __init__(self, bucket_size: int, is_master: bool = False) -> None:
        self._owned = Queue(actor_options={"num_cpus": 0}) if is_master else None

    def prepare(self) -> Queue | None:
        """Return the queue if this rank owns it."""
        return self._owned

    @classmethod
    def build_topology(cls, senders: int, receivers: int, prepared: list[Any]) -> tuple[Any, ...]:
        """Give every sender and receiver the first rank's queue, and the number of receivers."""
        return tuple(
            {"queue": [prepared[0]] * size, "receivers": [receivers] * size}
            for size in (senders, receivers)
        )

    def init_process_group(self, queue: Queue, receivers: int) -> None:
        """Keep the queue and the number of receivers for the coming sync."""
        self._queue, self._receivers = queue, receivers

    async def send_weights(self, weights: Iterable[Any], global_steps: int | None = None) -> None:
        """Gather the weights on every rank, and have the first queue a copy for each receiver."""
        whole = {name: tensor.clone() for name, tensor in weights}
        if self._owned is not None:
            for _ in range(self._receivers):
                await self._queue.put_async(whole)

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[Any]:
        """Take one copy from the queue, and yield its weights by name."""
        for named in (await self._queue.get_async()).items():
            yield named

    def finalize(self) -> None:
        """Do nothing, as the same queue serves every sync."""
