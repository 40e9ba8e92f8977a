"""Loads a model's weights and limits with transformers."""

from typing import Any, Literal

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from autocompact.errors import UserError
from autocompact.utils.files import find_model


def load_model(name: str, role: Literal["sampler", "learner"], threads: int | None = None) -> Any:
    """Load a model onto the GPU, or onto the CPU if there is none.

    Only a sampler on a GPU is in bfloat16. A learner needs float32 for its small updates to
    register.
    """
    on_gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if on_gpu and role == "sampler" else torch.float32
    return read_model(name, dtype, threads).to("cuda" if on_gpu else "cpu")


def read_limits(name: str) -> tuple[int | None, int]:
    """Return a model's longest sequence (None if it states none), and its vocabulary's size."""
    try:
        shape = AutoConfig.from_pretrained(find_model(name)).get_text_config()
    except (OSError, ValueError) as error:
        raise UserError(f"no model can be loaded from {name}: {error}") from error
    return getattr(shape, "max_position_embeddings", None), shape.vocab_size


def check_window(name: str, window: int) -> None:
    """Refuse a window that is longer than the model's own limit."""
    if (most := read_limits(name)[0]) and window > most:
        raise UserError(f"context.window is above {most}, the max_position_embeddings of {name}")


def limit_threads(threads: int | None) -> None:
    """Set the number of torch's CPU threads, if one is given."""
    if threads:
        torch.set_num_threads(threads)


def read_model(name: str, dtype: torch.dtype, threads: int | None = None) -> Any:
    """Read a model's weights into host memory."""
    limit_threads(threads)
    disable_progress_bar()
    try:
        return AutoModelForCausalLM.from_pretrained(find_model(name), dtype=dtype)
    except (OSError, ValueError) as error:
        raise UserError(f"no model can be loaded from {name}: {error}") from error
