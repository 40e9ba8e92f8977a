"""Stand-ins for the GPU, with which vLLM and verl run on a CPU in a rehearsal.

Nothing in `autocompact` imports them. vLLM and verl load them as plugins, when the environment
variables in `autocompact/config/rehearsal.py` ask for that. Read them in this order:

1. `vllm_platform` and `vllm_kernels`: vLLM's CPU platform, with its kernels in PyTorch.
2. `verl_platform` and `transport`: verl's device, and its weight sync without NCCL.
3. `fetch`: downloads what a recipe needs before the rehearsal starts.
"""

import os
from functools import partialmethod

_SWITCH = "AUTOCOMPACT_REHEARSAL"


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
