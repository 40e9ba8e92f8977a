"""Loads the chat format that a policy's settings name."""

import json
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tokenizers import Regex, pre_tokenizers
from transformers import AutoTokenizer, GenerationConfig, TokenizersBackend
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from autocompact.config import PolicyConfig
from autocompact.errors import UserError
from autocompact.models.formats.chat import ChatFormat
from autocompact.models.formats.families import has_library
from autocompact.utils.files import find, find_model, read_text


def load_format(policy: PolicyConfig) -> ChatFormat:
    """Return the chat format of the policy's tokenizer and template. The result is cached."""
    path = policy.template and find(policy.template, "configs/templates", ".jinja")
    source, template = find_model(policy.tokenizer or policy.model), path and read_text(path)
    return _load(source, template, json.dumps(policy.template_options))


@lru_cache(maxsize=4)
def _load(source: str, template: str | None, options: str) -> ChatFormat:
    try:
        tokenizer = _tokenizer(source)
    except (OSError, ValueError) as error:
        raise UserError(f"no tokenizer can be loaded from {source}: {error}") from error
    if template:
        tokenizer.chat_template = template
    stops: int | list[int] = []
    # vLLM also stops at the generation config's end tokens, so every sampler must.
    with suppress(OSError):
        stops = GenerationConfig.from_pretrained(source).eos_token_id or []
    return ChatFormat(tokenizer, [stops] if isinstance(stops, int) else stops, json.loads(options))


def _tokenizer(source: str) -> Any:
    """Load the tokenizer without running any code that comes with the model."""
    if get_tokenizer_config(source).get("tokenizer_class") != "TikTokenTokenizer":
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    if not has_library():
        raise ValueError("Kimi's tokenizer needs autocompact's `formats` extra")

    from renderers.tokenizer import KimiTokenizer

    # Kimi's rule for splitting words is in its code, and transformers would assume another.
    tokenizer = TokenizersBackend.from_pretrained(source)
    words = pre_tokenizers.Split(Regex(KimiTokenizer.pattern), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    return tokenizer
