"""Everything that `cluster.device=cpu` adds, so that vLLM, verl and DeepSpeed run without a GPU.

The rest of the package takes only the settings in this file. vLLM and verl load the other modules
as plugins, when these environment variables ask for them.
"""

import os
from functools import partialmethod

_SWITCH = "AUTOCOMPACT_REHEARSAL"

VARIABLES = {
    _SWITCH: "1",
    "DS_ACCELERATOR": "cpu",
    "VERL_PLATFORM": "cpu",
    "VERL_USE_EXTERNAL_MODULES": f"{__name__}.verl_platform,{__name__}.transport",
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


def find_vllm_platform() -> str | None:
    """Name the CPU platform during a rehearsal. Every vLLM process calls this as it starts."""
    return f"{__name__}.vllm_platform.TorchPlatform" if os.environ.get(_SWITCH) else None


def spare_cores() -> None:
    """Switch off vLLM's busy waiting and compiling in a rehearsal. vLLM calls this as a plugin."""
    if os.environ.get(_SWITCH):
        import torch
        from vllm.distributed.device_communicators.shm_broadcast import SpinCondition

        # Its processes would spin for a second after each message.
        SpinCondition.__init__ = partialmethod(SpinCondition.__init__, busy_loop_s=0)
        # Its sampler would compile for minutes, whatever `enforce_eager` says.
        torch.compiler.set_stance("force_eager")
