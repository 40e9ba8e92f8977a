"""Sends weights through Ray's object store, which takes NCCL's place in a rehearsal."""

from collections.abc import AsyncIterator, Iterable
from typing import Any

from ray.util.queue import Queue
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry


@CheckpointEngineRegistry.register("object_store")
class ObjectStoreTransport(CheckpointEngine):  # type: ignore[misc]
    """The first learner rank owns a queue, and puts one copy in it for each receiver."""

    def __init__(self, bucket_size: int, is_master: bool = False) -> None:
        self._owned = Queue(actor_options={"num_cpus": 0}) if is_master else None

    def prepare(self) -> Queue | None:
        return self._owned

    @classmethod
    def build_topology(cls, senders: int, receivers: int, prepared: list[Any]) -> tuple[Any, ...]:
        return tuple(
            {"queue": [prepared[0]] * size, "receivers": [receivers] * size}
            for size in (senders, receivers)
        )

    def init_process_group(self, queue: Queue, receivers: int) -> None:
        self._queue, self._receivers = queue, receivers

    async def send_weights(self, weights: Iterable[Any], global_steps: int | None = None) -> None:
        whole = {name: tensor.clone() for name, tensor in weights}
        if self._owned is not None:
            for _ in range(self._receivers):
                await self._queue.put_async(whole)

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[Any]:
        for named in (await self._queue.get_async()).items():
            yield named

    def finalize(self) -> None:
        """The queue serves every sync."""
