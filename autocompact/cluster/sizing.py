"""Memory estimates from a model's shape. No GPU has checked them."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from autocompact.config import ClusterConfig, LearnerConfig, RolloutConfig
from autocompact.errors import UserError
from autocompact.trainer import KEPT_SHARE
from autocompact.utils.files import BUNDLED, find_model

GIB = 2**30
SAMPLER_SHARE = 0.85  # The share of a GPU's memory that vLLM gets. Weight syncs use the rest.
_SAMPLER_OVERHEAD = 4 * GIB  # Activations and CUDA graphs.
_LEARNER_OVERHEAD = 9 * GIB  # CUDA, NCCL, gathered layers, and the buckets of a weight sync.
_LOGITS = 3 * GIB  # One chunk in float32, with two copies of its gradient.


class Shape(msgspec.Struct):
    """The keys of a Llama-like or Qwen-like config.json."""

    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    vocab_size: int
    intermediate_size: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    tie_word_embeddings: bool = False
    num_experts: int = 0
    num_local_experts: int = 0
    num_experts_per_tok: int = 1
    moe_intermediate_size: int | None = None

    @property
    def query_size(self) -> int:
        """The width of all query heads together."""
        return self.num_attention_heads * (self.head_dim or 0) or self.hidden_size

    @property
    def key_size(self) -> int:
        """The width of all key heads together."""
        heads = self.num_key_value_heads or self.num_attention_heads
        return heads * self.query_size // self.num_attention_heads

    @property
    def experts(self) -> int:
        """The number of experts in a layer, or 0 for a dense model."""
        return self.num_experts or self.num_local_experts

    @property
    def inner_size(self) -> int:
        """The inner width of the MLP, or of one expert."""
        return self.moe_intermediate_size or self.intermediate_size

    @property
    def parameters(self) -> int:
        """The number of parameters, leaving out norms and biases."""
        inner = 3 * self.inner_size * max(1, self.experts) + self.experts
        layer = 2 * (self.query_size + self.key_size) + inner
        tables = self.vocab_size * (1 if self.tie_word_embeddings else 2)
        return self.hidden_size * (self.num_hidden_layers * layer + tables)

    def trained(self, lora_rank: int | None) -> int:
        """Return the number of trained parameters: the adapters' with LoRA, and otherwise all."""
        if not lora_rank:
            return self.parameters
        sides = 2 * (self.query_size + self.key_size) + 4 * self.hidden_size
        sides += 0 if self.experts else 3 * (self.hidden_size + self.inner_size)
        return lora_rank * sides * self.num_hidden_layers


def read_shape(name: str) -> Shape:
    """Return a model's shape, from its folder, the bundled shapes or the Hugging Face Hub."""
    path = Path(find_model(name), "config.json")
    known = BUNDLED / "configs/shapes" / f"{Path(name).name.lower()}.json"
    if not path.exists() and not (path := known).exists():
        from huggingface_hub import hf_hub_download

        try:
            path = Path(hf_hub_download(name, "config.json"))
        except Exception as error:  # It raises what its HTTP library raises.
            raise UserError(f"the config.json of {name} cannot be had: {error}") from error
    try:
        return msgspec.json.decode(path.read_bytes(), type=Shape)
    except msgspec.DecodeError as error:
        raise UserError(f"its shape is not like Llama's or Qwen's ({error})") from error


@dataclass(frozen=True)
class LearnerMemory:
    """An estimate of what the learner needs, in bytes."""

    state: float  # On each GPU: weights, gradients and optimizer.
    activations: float
    host: float  # On each node.
    checkpoint: float

    @property
    def gpu(self) -> float:
        """The total on each GPU."""
        return self.state + self.activations + _LEARNER_OVERHEAD


def learner_memory(
    learner: LearnerConfig, cluster: ClusterConfig, shape: Shape, tokens: int, has_reference: bool
) -> LearnerMemory:
    """Estimate the learner's memory for samples of up to `tokens` tokens.

    The weights are bf16. The gradients, the master weights and Adam's two moments are float32.
    ZeRO-3 shards them all.
    """
    gpus, trained = cluster.learner_nodes * cluster.learner_gpus, shape.trained(learner.lora_rank)
    copies = 2 if has_reference else 1
    optimizer, offloads = 16 * trained, learner.offload_optimizer
    state = (2 * copies * shape.parameters + (0 if offloads else optimizer)) / gpus
    tokens = max(tokens, learner.micro_batch_tokens)
    expert = 3 * shape.inner_size + 2 * shape.hidden_size
    layer = (
        2
        * tokens
        * (4 * (shape.query_size + shape.hidden_size) + shape.num_experts_per_tok * expert)
    )
    kept = 2 * tokens * shape.hidden_size if learner.gradient_checkpointing else layer
    activations: float = kept * shape.num_hidden_layers + max(2 * layer, _LOGITS)
    if learner.gpu_kernels and learner.gradient_checkpointing:
        room = learner.kept_gb
        room = KEPT_SHARE * cluster.gpu_memory_gb if room is None else room
        activations += min(room * GIB, 2 * tokens * shape.query_size * shape.num_hidden_layers)
    # transformers has each rank read the whole model into host memory before it shards it.
    loading = 2 * shape.parameters * cluster.learner_gpus
    host = max(loading, (optimizer + 4 * trained) / cluster.learner_nodes if offloads else 0)
    return LearnerMemory(state, activations, host, 12 * trained)


def replica_kv_tokens(config: RolloutConfig, shape: Shape) -> int:
    """Estimate how many tokens fit in one replica's KV cache."""
    gpus = config.cluster.tensor_parallel
    free = gpus * (SAMPLER_SHARE * config.cluster.gpu_memory_gb * GIB - _SAMPLER_OVERHEAD)
    copies = max(1, gpus // (shape.num_key_value_heads or shape.num_attention_heads))
    each = 2 * 2 * shape.num_hidden_layers * shape.key_size * copies
    return max(0, int((free - 2 * shape.parameters) / each))


def episodes_in_cache(config: RolloutConfig, kv_tokens: int) -> int:
    """Return how many episodes fit in a KV cache, if each fills `cluster.kv_fill` of its window."""
    return max(1, int(kv_tokens / (config.cluster.kv_fill * config.context.window)))
