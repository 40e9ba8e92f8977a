"""A verl platform for machines without a GPU. Ray's GPUs are then only slots (`--num-gpus`)."""

from contextlib import nullcontext
from typing import Any

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry


def _constant(value: object) -> Any:
    return staticmethod(lambda *arguments, **options: value)


class _CpuModule:
    """Stands for `torch.cpu`, and adds the memory queries that verl makes of an accelerator."""

    empty_cache = _constant(None)
    get_device_name = _constant("CPU")
    mem_get_info = _constant((0, 0))
    memory_allocated = memory_reserved = max_memory_allocated = max_memory_reserved = _constant(0)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cpu, name)


@PlatformRegistry.register(platform="cpu")
class CpuPlatform(PlatformCUDA):  # type: ignore[misc]
    """A verl platform that computes on the CPU, and communicates over gloo."""

    device_name = vendor_name = "cpu"
    device_module = _CpuModule()
    communication_backend_name = _constant("gloo")
    current_device = _constant("cpu")
    device_count = _constant(1)
    is_available = _constant(True)
    is_platform_available = is_ipc_supported = _constant(False)  # Chosen only by VERL_PLATFORM.
    set_device = synchronize = empty_cache = set_allocator_settings = _constant(None)
    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)
    nvtx_range = _constant(nullcontext())
