"""A vLLM platform plugin that runs PyPI's CUDA build of vLLM on a CPU."""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from autocompact_rehearsal import vllm_kernels


class TorchPlatform(CpuPlatform):  # type: ignore[misc]
    """vLLM's own CPU platform, with PyTorch in place of the C++ kernels that the build lacks."""

    simple_compile_backend = "eager"

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        """Report an unknown architecture, as on x86 vLLM would need a CPU build of Triton."""
        return CpuArchEnum.OTHER

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        """Choose vLLM's standalone CPU model runner, whose kernels `vllm_kernels` provides."""
        return True

    def is_sleep_mode_available(self) -> bool:
        """Allow sleep, which verl asks for at each weight sync. A CPU worker keeps its memory."""
        return True

    @classmethod
    def import_kernels(cls) -> None:
        """Hide AMX from vLLM, and import no compiled kernels."""
        # On a processor with AMX, vLLM would repack the weights for kernels that we do not have.
        torch.cpu._is_amx_tile_supported = lambda: False


vllm_kernels.install()
