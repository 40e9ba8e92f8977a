"""The learner on Ray: the same update step, under DeepSpeed ZeRO-3 in a verl worker group."""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.util.placement_group import remove_placement_group
from verl.checkpoint_engine import CheckpointEngineRegistry
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup

from autocompact.config import Config
from autocompact.errors import UserError
from autocompact.models import read_model
from autocompact.runner.cluster import own_errors
from autocompact.train.learner import NOT_FINITE, prepare_for_training, set_learning_rate
from autocompact.train.lora import merged_weights
from autocompact.train.update import Batch, Row, metrics, micro_batch_loss, plan, summed_loss


class RayLearner:
    def __init__(self, config: Config) -> None:
        cluster = config.cluster
        self._config = config
        self._pool = RayResourcePool(
            [cluster.learner_gpus] * cluster.learner_nodes, max_colocate_count=1
        )
        worker = RayClassWithInitArgs(ray.remote(LearnerWorker), config)
        self.workers = RayWorkerGroup(self._pool, worker, device_name=cluster.device)
        self._on_all("start")

    def update(self, batch: Batch) -> dict[str, float | None]:
        result: dict[str, float | None] = self.workers.update(*self._shared_out(batch))[0]
        if not 0 <= (result["grad_norm"] or 0) < math.inf:  # DeepSpeed reports NaN as -1.
            raise UserError(NOT_FINITE)
        return result

    def loss(self, batch: Batch) -> float:
        return float(sum(self.workers.loss(*self._shared_out(batch))))

    def save(self, folder: Path) -> None:
        self._on_all("save", folder)

    def restore(self, folder: Path) -> None:
        self._on_all("restore", folder)

    def export(self, folder: Path) -> None:
        self._on_all("export", folder)

    def close(self) -> None:
        """Frees the GPUs for a later stage."""
        for group in self._pool.pgs:
            remove_placement_group(group)

    def _shared_out(self, batch: Batch) -> tuple[list[list[list[Row]]], list[Batch]]:
        ranks = self.workers.world_size
        shares = plan(batch.rows, self._config.learner.micro_batch_tokens, ranks)
        return shares, [replace(batch, rows=[])] * ranks

    def _on_all(self, method: str, *arguments: object) -> None:
        with own_errors():
            getattr(self.workers, method)(*arguments)


def deepspeed_config(config: Config) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": 1,
        # A batch is as many passes as it takes: `step` ends it, and the loss is not rescaled.
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": config.learner.max_grad_norm,
        "bf16": {"enabled": config.cluster.device == "cuda"},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": {
            "stage": 3,
            "overlap_comm": False,
            "reduce_bucket_size": 10**8 if config.cluster.device == "cuda" else 10**6,
            "stage3_param_persistence_threshold": 0,
        },
    }


class LearnerWorker(Worker):  # type: ignore[misc]
    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config = config

    @register(Dispatch.ONE_TO_ALL)
    def start(self) -> None:
        import deepspeed
        from transformers.integrations.deepspeed import HfDeepSpeedConfig

        on_gpu = self._config.cluster.device == "cuda"
        os.environ["LOCAL_RANK"] = str(torch.cuda.current_device() if on_gpu else 0)
        dist.init_process_group("nccl" if on_gpu else "gloo")
        settings = deepspeed_config(self._config)
        # While this object lives, transformers loads each weight straight into its shards.
        self._sharded_loading = HfDeepSpeedConfig(settings)
        self._model = read_model(self._config, torch.bfloat16 if on_gpu else torch.float32)
        optimizer = prepare_for_training(self._model, self._config.learner, self._config.seed)
        self._engine = deepspeed.initialize(
            model=self._model, optimizer=optimizer, config=settings
        )[0]

    @register(Dispatch.DP_COMPUTE)
    def update(self, share: list[list[Row]], batch: Batch) -> dict[str, float | None]:
        engine = self._engine
        sums = torch.zeros(3, device=engine.device)
        for rows in share:
            loss, part = micro_batch_loss(engine, rows, batch, engine.device)
            engine.backward(loss * self.world_size)  # DeepSpeed averages over ranks; we want a sum.
            sums += part
        set_learning_rate(engine.optimizer, batch.learning_rate)
        engine.step()
        dist.all_reduce(sums)
        return metrics(sums, float(engine.get_global_grad_norm()))

    @register(Dispatch.DP_COMPUTE)
    def loss(self, share: list[list[Row]], batch: Batch) -> float:
        return summed_loss(self._engine, share, batch, self._engine.device)

    @register(Dispatch.ONE_TO_ALL)
    def save(self, folder: Path) -> None:
        self._engine.save_checkpoint(
            str(folder), tag="deepspeed", save_latest=False, exclude_frozen_parameters=True
        )

    @register(Dispatch.ONE_TO_ALL)
    def restore(self, folder: Path) -> None:
        shards = len([*folder.glob("deepspeed/*optim_states.pt")])
        if shards != self.world_size:
            raise UserError(f"{folder} was saved by {shards} learner GPUs, and needs as many")
        whole = not self._config.learner.lora_rank
        if not self._engine.load_checkpoint(str(folder), "deepspeed", load_module_strict=whole)[0]:
            raise UserError(f"DeepSpeed cannot read the checkpoint {folder}")

    @register(Dispatch.ONE_TO_ALL)
    def export(self, folder: Path) -> None:
        weights = {name: tensor.cpu() for name, tensor in self._weights() if self.rank == 0}
        if self.rank == 0:
            self._model.save_pretrained(folder, state_dict=weights)

    @register(Dispatch.ONE_TO_ALL)
    def connect(self, transport: Any) -> None:
        self._transport = CheckpointEngineRegistry.new(
            transport.backend,
            is_master=self.rank == 0,
            bucket_size=transport.update_weights_bucket_megabytes << 20,
            **transport.engine_kwargs.get(transport.backend, {}),
        )

    # verl's CheckpointEngineManager calls the next two by name.
    @register(Dispatch.DP_COMPUTE, blocking=False)
    def execute_checkpoint_engine(self, method: str, *arguments: Any, **options: Any) -> Any:
        return getattr(self._transport, method)(*arguments, **options)

    @register(Dispatch.ONE_TO_ALL, blocking=False)
    async def update_weights(self, global_steps: int, mode: str) -> None:
        from verl.workers.engine.fsdp.utils import unfuse_moe_params

        weights = unfuse_moe_params(self._weights(), self._model.config.model_type)
        await self._transport.send_weights(weights, global_steps=global_steps)

    def _weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Whole weights, one at a time. Every rank must walk this to its end."""
        return merged_weights(self._model, _gathered)


def _gathered(parameter: torch.Tensor) -> torch.Tensor:
    from deepspeed import zero
    from deepspeed.utils import safe_get_full_fp32_param

    if parameter.requires_grad:
        master: torch.Tensor = safe_get_full_fp32_param(parameter)
        return master.detach()
    with zero.GatheredParameters(parameter):  # A frozen weight has no float32 master.
        return parameter.detach().clone()
