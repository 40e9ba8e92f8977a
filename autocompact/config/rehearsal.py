"""The settings with which `cluster.device=cpu` runs vLLM, verl and DeepSpeed without a GPU.

The stand-ins that they switch on are no part of this package. They are in `autocompact_rehearsal`.
"""

VARIABLES = {
    "AUTOCOMPACT_REHEARSAL": "1",
    "DS_ACCELERATOR": "cpu",
    "VERL_PLATFORM": "cpu",
    "VERL_USE_EXTERNAL_MODULES": (
        "autocompact_rehearsal.verl_platform,autocompact_rehearsal.transport"
    ),
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # The engine shares its cores with the learner.
}

# These are options of `vllm serve`. verl passes the same ones to its engines.
ENGINE_OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"], "cudagraph_mode": "NONE"},
    "kv_cache_memory_bytes": 2**29,
    "block_size": 32,
    "max_num_seqs": 64,
}

VERL_SETTINGS = {
    "rollout.engine_kwargs.vllm": ENGINE_OPTIONS,
    "rollout.checkpoint_engine.backend": "object_store",
    "rollout.checkpoint_engine.update_weights_bucket_megabytes": 256,
}
