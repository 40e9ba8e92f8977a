"""vLLM replicas under verl: their configuration, and sampling from them."""

import asyncio
from typing import Any

from hydra import compose, initialize_config_module
from omegaconf import DictConfig, OmegaConf
from ray.exceptions import RayError

from autocompact.cluster.sizing import SAMPLER_SHARE
from autocompact.config import RolloutConfig, rehearsal
from autocompact.errors import InfrastructureError
from autocompact.models.tokens import Generation, Request
from autocompact.utils.files import find_model

_TRIES = 10


def verl_config(config: RolloutConfig) -> DictConfig:
    """Return verl's default configuration, with the recipe's settings for the replicas."""
    cluster, context = config.cluster, config.context
    ours: dict[str, object] = {
        "model.path": find_model(config.policy.model),
        "model.tokenizer_path": find_model(config.policy.tokenizer or config.policy.model),
        "rollout.name": "vllm",
        "rollout.checkpoint_engine.backend": "nccl",
        # Each sync makes an NCCL group of its own, so that replicas can come and go.
        "rollout.checkpoint_engine.engine_kwargs.nccl": {"rebuild_group": True},
        "rollout.nnodes": cluster.sampler_nodes,
        "rollout.n_gpus_per_node": cluster.sampler_gpus,
        "rollout.tensor_model_parallel_size": cluster.tensor_parallel,
        "rollout.gpu_memory_utilization": SAMPLER_SHARE,
        "rollout.enable_prefix_caching": True,
        "rollout.max_model_len": context.window,
        "rollout.prompt_length": context.window,
        "rollout.response_length": context.window,
        "rollout.temperature": config.policy.sampling_temperature,
        "rollout.logprobs_mode": "processed_logprobs",  # After temperature, as the learner's are.
    }
    if cluster.device == "cpu":
        ours |= rehearsal.VERL_SETTINGS
    with initialize_config_module("verl.trainer.config", version_base=None):
        settings: DictConfig = compose("ppo_trainer")
    for key, value in ours.items():
        OmegaConf.update(settings, f"actor_rollout_ref.{key}", value, force_add="kwargs" in key)
    return settings


class VerlSampler:
    """A sampler that reaches GRPO's replicas through verl's router."""

    def __init__(self, client: Any) -> None:
        self._client = client

    async def sample(self, request: Request) -> Generation:
        """Return one generation, with its log-probabilities and the version of its weights."""
        output = await self._generate(request)
        # No time is charged to the episode: here it can't be told from queues and weight syncs.
        return Generation(
            list(output.token_ids),
            list(output.log_probs or ()),
            version=output.extra_fields["global_steps"],
            cached=output.extra_fields.get("num_cached_tokens"),
        )

    async def _generate(self, request: Request) -> Any:
        """Send the request, and retry it if its replica fails.

        A dead replica leaves the rotation within a second, and another takes its requests.
        """
        fields, failures = request.vllm_fields() | {"logprobs": True}, 0
        while True:
            try:
                return await self._client.generate(
                    request.session, prompt_ids=request.prompt, sampling_params=fields
                )
            except RayError as error:
                # Waiting for a replica is not a failure, and policy.timeout limits the wait.
                failures += "No available servers" not in str(error)
                if failures >= _TRIES:
                    raise InfrastructureError(f"a replica failed: {str(error)[-600:]}") from error
                await asyncio.sleep(1)

    async def close(self) -> None:
        """Do nothing, as the driver owns the replicas and stops them."""
