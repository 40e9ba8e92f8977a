"""Qwen's real vocabulary, with Qwen3-Coder's control tokens at their real ids."""

import json
from functools import cache
from importlib.metadata import distribution

from support import shared

from autocompact.models.formats.chat import ChatFormat

QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@cache
def qwen_backend():
    from tokenizers import AddedToken, normalizers
    from transformers.convert_slow_tokenizer import TikTokenConverter

    added = json.loads(shared("qwen3-coder/tokenizer_config.json").read_text())
    ranks = distribution("qwen-agent").locate_file("qwen_agent/utils/qwen.tiktoken")
    backend = TikTokenConverter(str(ranks), QWEN_SPLIT, extra_special_tokens=[]).converted()
    backend.normalizer = normalizers.NFC()
    for number, token in added["added_tokens_decoder"].items():
        backend.add_tokens(
            [AddedToken(token["content"], special=token["special"], normalized=False)]
        )
        assert backend.token_to_id(token["content"]) == int(number)
    return backend


def qwen_format(folder="qwen3-coder"):
    from transformers import PreTrainedTokenizerFast

    template = json.loads(shared(f"{folder}/tokenizer_config.json").read_text())["chat_template"]
    return ChatFormat(
        PreTrainedTokenizerFast(
            tokenizer_object=qwen_backend(), eos_token="<|im_end|>", chat_template=template
        )
    )
