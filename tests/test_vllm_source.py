"""vLLM cannot run here, so all that we rely on is looked up in the pinned version's source."""

import ast
import re
import shutil
from importlib.metadata import distribution

import pytest
import torch
from support import ROOT, needs, shared, tiny_model

from autocompact.policies.served import server_command
from autocompact.policies.tokens import Request
from autocompact.recipe import load_recipe
from autocompact.train.lora import merged_weights

SOURCE = ROOT / ".venv/vllm-source"  # launch/setup-tests.sh unpacks it.
FIELDS = Request("", [], 1, 0, [], 1.0, 1.0).vllm_fields().keys()
VERL_SERVER = "verl/workers/rollout/vllm_rollout/vllm_async_server.py"


def source(path):
    if path.startswith("verl/"):
        return distribution("verl").locate_file(path).read_text()
    needs((SOURCE / "vllm-0.24.0.dist-info").exists(), "vLLM's source is not unpacked")
    return (SOURCE / "vllm" / path).read_text()


def definition(path, *names):
    node = ast.parse(source(path))
    for name in names:
        node = next(child for child in node.body if getattr(child, "name", "") == name)
    return node


def code(path, *names):
    return ast.unparse(definition(path, *names))


def fields(path, name):
    body = definition(path, name).body
    assigned = (node.target.id for node in body if isinstance(node, ast.AnnAssign))
    return {*assigned, *(getattr(node, "name", "") for node in body)}


def flags():
    engine = re.findall(r'add_argument\(\s*"--([\w-]+)"', source("engine/arg_utils.py"))
    frontend = (
        fields("entrypoints/openai/cli_args.py", c) for c in ("BaseFrontendArgs", "FrontendArgs")
    )
    return {name.replace("-", "_") for name in engine}.union(*frontend)


@pytest.fixture(scope="module")
def config():
    return load_recipe(ROOT / "recipes/grpo_swegym.yaml", ["policy.model=Qwen/Qwen3"])[0].config


def test_the_published_recipe_passes_verl_s_config_classes(config, practice, tmp_path):
    from verl.utils.config import omega_conf_to_dataclass

    from autocompact.train.cluster.sampler import verl_config

    ours = verl_config(config).actor_rollout_ref
    rollout = omega_conf_to_dataclass(ours.rollout)
    transport = omega_conf_to_dataclass(ours.rollout.checkpoint_engine)
    assert (rollout.name, transport.backend, rollout.enable_prefix_caching) == (
        "vllm",
        "nccl",
        True,
    )
    assert rollout.max_model_len == rollout.prompt_length == rollout.response_length == 32768
    assert (rollout.tensor_model_parallel_size, rollout.n_gpus_per_node) == (2, 8)
    assert rollout.logprobs_mode == "processed_logprobs"
    assert re.search(
        r'LogprobsMode = Literal\[[^]]*"processed_logprobs"', source("config/model.py")
    )
    engine = "verl/checkpoint_engine/nccl_checkpoint_engine.py", "NCCLCheckpointEngine", "__init__"
    known = {argument.arg for argument in definition(*engine).args.args}
    assert {"is_master", "bucket_size", *transport.engine_kwargs["nccl"]} <= known
    assert transport.engine_kwargs["nccl"]["rebuild_group"] and "group_name: str='default'" in code(
        *engine
    )
    practice.tokenizer.save_pretrained(tmp_path)
    shutil.copy(shared("qwen3-coder/config.json"), tmp_path)
    ours.model.path = ours.model.tokenizer_path = str(tmp_path)
    assert omega_conf_to_dataclass(ours.model).hf_config.num_experts == 128


def test_vllm_knows_every_argument_of_both_servers(config):
    launch = definition(VERL_SERVER, "vLLMHttpServer", "launch_server")
    [verl_s] = [
        node.value
        for node in launch.body
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", "") == "args"
    ]
    names = {key.value for key in verl_s.keys if key}
    assert {"max_model_len", "logprobs_mode", "enable_prefix_caching"} <= names <= flags()
    ours = {word[2:].partition("=")[0].replace("-", "_") for word in server_command(config, 1)[3:]}
    assert len(ours) == 9 and ours <= flags()
    assert {"VLLM_API_KEY", "VLLM_NO_USAGE_STATS"} <= set(
        re.findall(r'"(VLLM_\w+)"', source("envs.py"))
    )
    assert '@router.get("/health"' in source("entrypoints/serve/instrumentator/health.py")


def test_vllm_knows_every_field_of_a_request_and_its_response():
    assert {*FIELDS, "logprobs"} <= fields("sampling_params.py", "SamplingParams")
    assert "self.top_k < -1" in code("sampling_params.py", "SamplingParams", "_verify_args")
    completion = "entrypoints/openai/completion/protocol.py"
    sent = {*FIELDS, "model", "prompt", "logprobs", "return_token_ids"}
    assert sent <= fields(completion, "CompletionRequest")
    assert {"token_ids", "logprobs"} <= fields(completion, "CompletionResponseChoice")
    assert "token_logprobs" in fields(completion, "CompletionLogProbs")
    generate = code(VERL_SERVER, "vLLMHttpServer", "generate")
    assert "SamplingParams(max_tokens=max_tokens, **sampling_params)" in generate
    assert all(key in generate for key in ("'global_steps'", "'num_cached_tokens'"))


def test_a_sync_clears_the_prefix_cache_or_fails():
    manager = code("verl/checkpoint_engine/base.py", "CheckpointEngineManager", "update_weights")
    order = "abort_replicas", "rollout.update_weights", "resume_generation_replicas"
    assert sorted(order, key=manager.index) == list(order)
    abort = code(VERL_SERVER, "vLLMHttpServer", "abort_all_requests")
    assert "reset_prefix_cache: bool=True" in abort and "clear_cache=reset_prefix_cache" in abort
    assert "reset_running_requests: bool=True" in code(
        "v1/engine/core.py", "EngineCore", "_reset_caches"
    )
    reset = code("v1/core/sched/scheduler.py", "Scheduler", "reset_prefix_cache")
    assert re.search(r"if reset_running_requests and \(not reset_successful\):\s+raise", reset)


def test_a_replica_s_health_and_capacity_are_where_we_read_them():
    assert "self.engine = engine_client" in code(VERL_SERVER, "vLLMHttpServer", "run_server")
    assert "errored" in fields("v1/engine/async_llm.py", "AsyncLLM")
    assert "self.vllm_config = vllm_config" in code(
        "v1/engine/async_llm.py", "AsyncLLM", "__init__"
    )
    client = source("v1/engine/core_client.py")
    assert (
        "vllm_config.cache_config.num_gpu_blocks = " in client
        and "cache_config.block_size = " in client
    )


def test_every_synced_weight_has_a_place_in_vllm_s_model():
    """Follows each name through the attributes of vLLM's classes, as its loader does."""
    from verl.workers.engine.fsdp.utils import unfuse_moe_params

    path = "model_executor/models/qwen3_moe.py"
    owners = {"": "Qwen3MoeForCausalLM", "model": "Qwen3MoeModel", "layers": "Qwen3MoeDecoderLayer"}
    owners |= {"self_attn": "Qwen3MoeAttention", "mlp": "Qwen3MoeSparseMoeBlock"}
    loader = code(path, "Qwen3MoeModel", "load_weights")
    packed = {part: whole for whole, part in re.findall(r"\('(qkv_proj)', '(\w+)'", loader)}
    expert_parts = re.findall(
        r"ckpt_\w+_name='(\w+)'", code(path, "Qwen3MoeModel", "get_expert_mapping")
    )
    synced = dict(unfuse_moe_params(merged_weights(tiny_model(moe=True)), "qwen3_moe"))
    for name, tensor in synced.items():
        *parts, last = (part for part in name.split(".") if not part.isdigit())
        if "experts" in parts:
            assert parts.pop() in expert_parts and tensor.ndim == 2
        for owner, part in zip(["", *parts], parts, strict=False):
            assert re.search(
                rf"self\.{packed.get(part, part)}\b.* = ", code(path, owners[owner], "__init__")
            )
        assert last == "weight" and tensor.dtype == torch.float32
    assert len(synced) == 3 + 2 * (9 + 4 * 3)
