"""Loading a model's weights with transformers."""

from typing import Any, Literal

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from autocompact.config import Config
from autocompact.errors import UserError
from autocompact.files import find_model


def load_model(config: Config, role: Literal["sampler", "learner"]) -> Any:
    """On the GPU if there is one. A learner is float32, which small learning rates need."""
    on_gpu = torch.cuda.is_available()
    dtype = torch.bfloat16 if on_gpu and role == "sampler" else torch.float32
    return read_model(config, dtype).to("cuda" if on_gpu else "cpu")


def read_limits(name: str) -> tuple[int | None, int]:
    """The longest sequence that a model takes, and the size of its vocabulary."""
    try:
        shape = AutoConfig.from_pretrained(find_model(name)).get_text_config()
    except (OSError, ValueError) as error:
        raise UserError(f"no model can be loaded from {name}: {error}") from error
    return getattr(shape, "max_position_embeddings", None), shape.vocab_size


def limit_threads(config: Config) -> None:
    if config.threads:
        torch.set_num_threads(config.threads)


def read_model(config: Config, dtype: torch.dtype) -> Any:
    limit_threads(config)
    disable_progress_bar()
    name = config.policy.model
    try:
        model = AutoModelForCausalLM.from_pretrained(find_model(name), dtype=dtype)
    except (OSError, ValueError) as error:
        raise UserError(f"no model can be loaded from {name}: {error}") from error
    most = getattr(model.config, "max_position_embeddings", None)
    if most and config.context.window > most and config.job != "sft":
        raise UserError(f"context.window is above {most}, the max_position_embeddings of {name}")
    return model
