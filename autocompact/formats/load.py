"""The chat format that a policy's settings name."""

from contextlib import suppress
from functools import lru_cache

from transformers import AutoTokenizer, GenerationConfig

from autocompact.config import PolicyConfig
from autocompact.errors import UserError
from autocompact.files import find, find_model, read_text
from autocompact.formats.chat import ChatFormat


def load_format(policy: PolicyConfig) -> ChatFormat:
    path = policy.template and find(policy.template, "configs/templates", ".jinja")
    return _load(find_model(policy.tokenizer or policy.model), read_text(path) if path else None)


@lru_cache(maxsize=4)
def _load(source: str, template: str | None) -> ChatFormat:
    try:
        tokenizer = AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError) as error:
        raise UserError(f"no tokenizer can be loaded from {source}: {error}") from error
    if template:
        tokenizer.chat_template = template
    stops: int | list[int] = []
    # vLLM also stops at the generation config's end tokens, so every sampler must.
    with suppress(OSError):
        stops = GenerationConfig.from_pretrained(source).eos_token_id or []
    return ChatFormat(tokenizer, [stops] if isinstance(stops, int) else stops)
