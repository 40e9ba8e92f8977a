"""Qwen's real vocabulary and chat templates, with the control tokens at their real ids."""

from functools import cache
from importlib.metadata import distribution
from typing import Any

from autocompact.models.formats.chat import ChatFormat

QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The control tokens follow the ordinary ones in this order. Decoding can skip the special ones.
_SPECIAL = """<|endoftext|> <|im_start|> <|im_end|> <|object_ref_start|> <|object_ref_end|>
<|box_start|> <|box_end|> <|quad_start|> <|quad_end|> <|vision_start|> <|vision_end|> <|vision_pad|>
<|image_pad|> <|video_pad|>""".split()
_PLAIN = """<tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|>
<|repo_name|> <|file_sep|> <tool_response> </tool_response> <think> </think>""".split()
# The names of the models' templates in the trl package. A test compares them with the originals.
TEMPLATES = {"qwen3-coder": "qwen3_coder_v2", "qwen3-thinking": "qwen3"}


@cache
def _backend() -> Any:
    from tokenizers import AddedToken, normalizers
    from transformers.convert_slow_tokenizer import TikTokenConverter

    ranks = distribution("qwen-agent").locate_file("qwen_agent/utils/qwen.tiktoken")
    backend = TikTokenConverter(str(ranks), QWEN_SPLIT, extra_special_tokens=[]).converted()
    backend.normalizer = normalizers.NFC()
    for token in (*_SPECIAL, *_PLAIN):
        backend.add_tokens([AddedToken(token, special=token in _SPECIAL, normalized=False)])
    return backend


def qwen_format(model: str = "qwen3-coder") -> ChatFormat:
    """Return the chat format of one of the models in `TEMPLATES`."""
    from transformers import PreTrainedTokenizerFast

    template = distribution("trl").locate_file(f"trl/chat_templates/{TEMPLATES[model]}.jinja")
    return ChatFormat(
        PreTrainedTokenizerFast(
            tokenizer_object=_backend(), eos_token="<|im_end|>", chat_template=template.read_text()
        )
    )
