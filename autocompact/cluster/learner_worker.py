"""One rank of the learner on Ray, which runs `trainer/update.py` under DeepSpeed ZeRO-3."""

import os
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from ray.util import collective
from verl.checkpoint_engine import CheckpointEngineRegistry
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register

from autocompact.config import ClusterConfig
from autocompact.models.weights import read_model
from autocompact.rl.batch import PADDING, Batch, Sample
from autocompact.trainer.learner import (
    LearnerSetup,
    choose_route,
    prepare_for_training,
    set_learning_rate,
    set_step,
    trainable,
)
from autocompact.trainer.lora import merged_weights
from autocompact.trainer.route import Route
from autocompact.trainer.shards import load_state, save_state
from autocompact.trainer.update import UpdateStep, metrics


def deepspeed_config(
    setup: LearnerSetup, cluster: ClusterConfig, offload: bool = False
) -> dict[str, Any]:
    """Return DeepSpeed's settings: ZeRO-3, with gradients accumulated in float32."""
    on_gpu = cluster.device == "cuda"
    offloading = {"offload_optimizer": {"device": "cpu", "pin_memory": on_gpu}} if offload else {}
    return {
        "train_micro_batch_size_per_gpu": 1,
        # A batch has any number of passes, so our call to `step` ends it, with no rescaled loss.
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": setup.config.max_grad_norm,
        "bf16": {"enabled": cluster.in_bf16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        # Use torch's AdamW even when offloading, so that there is nothing to compile.
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": 3,
            **offloading,
            "overlap_comm": False,
            "reduce_bucket_size": 10**8 if on_gpu else 10**6,
            "stage3_param_persistence_threshold": 0,
        },
    }


class LearnerWorker(Worker):  # type: ignore[misc]
    """One rank of the learner, which holds a shard of each weight and of the optimizer."""

    def __init__(self, setup: LearnerSetup, cluster: ClusterConfig) -> None:
        super().__init__()
        self._setup, self._cluster = setup, cluster

    @register(Dispatch.ONE_TO_ALL)
    def start(self) -> Route:
        """Join the other ranks, load the model into its shards, and return the update's route."""
        import deepspeed
        from transformers.integrations.deepspeed import HfDeepSpeedConfig

        setup, cluster = self._setup, self._cluster
        on_gpu = cluster.device == "cuda"
        dtype = torch.bfloat16 if cluster.in_bf16 else torch.float32
        os.environ["LOCAL_RANK"] = str(torch.cuda.current_device() if on_gpu else 0)
        patience = timedelta(seconds=cluster.timeout)
        dist.init_process_group("nccl" if on_gpu else "gloo", timeout=patience)
        settings = deepspeed_config(setup, cluster, setup.config.offload_optimizer)
        # While this object lives, transformers loads each weight straight into its shards.
        self._sharded_loading = HfDeepSpeedConfig(settings)
        self._model = read_model(setup.model, dtype, setup.threads)
        reference = read_model(setup.model, dtype, setup.threads) if setup.has_reference else None
        self._adam = prepare_for_training(self._model, setup.config, setup.seed)
        self._engine = deepspeed.initialize(
            model=self._model, optimizer=self._adam, config=settings
        )[0]
        device = self._engine.device
        route = choose_route(self._model, reference, setup.config, device)
        if reference:
            reference = deepspeed.initialize(
                model=reference, config=deepspeed_config(setup, cluster)
            )[0]
            reference.eval()
        self._step = UpdateStep(self._engine, route, device, reference)
        return route

    @register(Dispatch.DP_COMPUTE)
    def update(self, share: list[list[Sample]], batch: Batch) -> dict[str, float | None]:
        """Accumulate the gradient of this rank's micro-batches, and step with the other ranks."""
        engine = self._engine
        # DeepSpeed averages the gradient over the ranks, so scale the loss up to get their sum.
        sums = self._step.accumulate(share, batch, lambda x: engine.backward(x * self.world_size))
        set_learning_rate(engine.optimizer, batch.learning_rate)
        engine.step()
        dist.all_reduce(sums)
        return metrics(sums, float(engine.get_global_grad_norm()), batch)

    @register(Dispatch.DP_COMPUTE)
    def loss(self, share: list[list[Sample]], batch: Batch) -> float:
        """Return the loss of this rank's micro-batches."""
        return self._step.loss(share, batch)

    @register(Dispatch.ONE_TO_ALL)
    def save(self, folder: Path) -> None:
        """Write this rank's slice of the float32 weights and of Adam's moments."""
        from deepspeed.utils import safe_get_local_fp32_param, safe_get_local_optimizer_state

        def own_slice(weight: torch.Tensor, kind: str) -> Any:
            if kind == "weights":
                return safe_get_local_fp32_param(weight)
            return safe_get_local_optimizer_state(weight, kind)

        save_state(
            folder, trainable(self._model), self._adam, own_slice, self.rank, self.world_size
        )

    @register(Dispatch.ONE_TO_ALL)
    def restore(self, folder: Path) -> None:
        """Load this rank's slice of the weights and of Adam's moments."""
        from deepspeed.utils import safe_set_local_fp32_param, safe_set_local_optimizer_state

        def put(weight: Any, kind: str, values: torch.Tensor) -> None:
            if kind == "weights":
                safe_set_local_fp32_param(weight, values)
                weight.ds_tensor.data.copy_(values)  # The copy that the model computes with.
            else:
                safe_set_local_optimizer_state(weight, values, kind)

        self.update([[PADDING]], Batch([], 1, 0.0))  # Adam makes its state at its first step.
        step = load_state(
            folder, trainable(self._model), put, rank=self.rank, ranks=self.world_size
        )
        set_step(self._adam, step)

    @register(Dispatch.ONE_TO_ALL)
    def export(self, folder: Path) -> None:
        """Gather the weights, and save them for transformers on rank 0."""
        weights = {name: tensor.cpu() for name, tensor in self._weights() if self.rank == 0}
        if self.rank == 0:
            self._model.save_pretrained(folder, state_dict=weights)

    @register(Dispatch.ONE_TO_ALL)
    def connect(self, transport: Any) -> None:
        """Make a new transport (verl's checkpoint engine) for sending weights to the replicas."""
        if collective.is_group_initialized("default"):  # A failed sync left verl's group behind.
            collective.destroy_collective_group("default")
        self._transport = CheckpointEngineRegistry.new(
            transport.backend,
            is_master=self.rank == 0,
            bucket_size=transport.update_weights_bucket_megabytes << 20,
            **transport.engine_kwargs.get(transport.backend, {}),
        )

    # verl's CheckpointEngineManager calls the next two by name.
    @register(Dispatch.DP_COMPUTE, blocking=False)
    def execute_checkpoint_engine(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Call a method of the transport."""
        return getattr(self._transport, method)(*arguments, **options)

    @register(Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps: int, mode: str) -> None:
        """Send the whole weights to the replicas, as version `global_steps`."""
        from verl.workers.engine.fsdp.utils import unfuse_moe_params

        weights = unfuse_moe_params(self._weights(), self._model.config.model_type)
        await self._transport.send_weights(weights, global_steps=global_steps)

    def _weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield whole weights, one at a time. Every rank must iterate to the end."""
        return merged_weights(self._model, _gathered)


def _gathered(parameter: torch.Tensor) -> torch.Tensor:
    """Return the whole of a sharded weight, in float32 if it is trained."""
    from deepspeed import zero
    from deepspeed.utils import safe_get_full_fp32_param

    if parameter.requires_grad:
        master: torch.Tensor = safe_get_full_fp32_param(parameter)
        return master.detach()
    with zero.GatheredParameters(parameter):  # A frozen weight has no float32 master.
        return parameter.detach().clone()
