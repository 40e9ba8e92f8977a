"""vLLM replicas under verl: their configuration, and sampling from them."""

from typing import Any

from hydra import compose, initialize_config_module
from omegaconf import DictConfig, OmegaConf
from ray.exceptions import RayError

from autocompact.config import Config
from autocompact.errors import InfrastructureError
from autocompact.files import find_model
from autocompact.policies.tokens import Piece, Request


def verl_config(config: Config) -> DictConfig:
    cluster, context = config.cluster, config.context
    on_gpu = cluster.device == "cuda"
    ours = {
        "model.path": find_model(config.policy.model),
        "model.tokenizer_path": find_model(config.policy.tokenizer or config.policy.model),
        "rollout.name": "vllm" if on_gpu else "cpu",
        "rollout.checkpoint_engine.backend": "nccl" if on_gpu else "object_store",
        "rollout.nnodes": cluster.sampler_nodes,
        "rollout.n_gpus_per_node": cluster.sampler_gpus,
        "rollout.tensor_model_parallel_size": cluster.tensor_parallel,
        "rollout.gpu_memory_utilization": 0.85,  # The learner has GPUs of its own.
        "rollout.max_model_len": context.window,
        "rollout.prompt_length": context.window,
        "rollout.response_length": context.window,
        "rollout.temperature": config.policy.sampling_temperature,
        "rollout.logprobs_mode": "processed_logprobs",  # After temperature, as the learner's are.
    }
    with initialize_config_module("verl.trainer.config", version_base=None):
        settings: DictConfig = compose("ppo_trainer")
    for key, value in ours.items():
        OmegaConf.update(settings, f"actor_rollout_ref.{key}", value)
    return settings


class VerlSampler:
    def __init__(self, client: Any) -> None:
        self._client = client

    async def sample(self, request: Request) -> Piece:
        fields = request.vllm_fields() | {"logprobs": True}
        try:
            output = await self._client.generate(
                request.session, prompt_ids=request.prompt, sampling_params=fields
            )
        except RayError as error:
            raise InfrastructureError(f"a replica failed: {error}") from error
        # No time is charged to the episode: here it can't be told from queues and weight syncs.
        return Piece(
            list(output.token_ids),
            list(output.log_probs or ()),
            version=output.extra_fields["global_steps"],
            cached=output.extra_fields.get("num_cached_tokens"),
        )

    async def close(self) -> None:
        """The replicas belong to the driver."""
