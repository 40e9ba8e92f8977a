"""LLMLingua-2: a token classifier keeps a share of the history's words."""

import sys
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from autocompact.compaction.base import HistoryCompressor, State
from autocompact.compaction.side_models import loaded, with_model


class LlmLingua(HistoryCompressor):
    """Shortens a long history to `context.keep_rate` of its tokens, with LLMLingua-2."""

    needs = {"llmlingua": "llmlingua"}

    def load(self) -> None:
        """Load the classifier."""
        loaded(_load, self.config.llmlingua_model)

    async def shorten(self, state: State, history: str) -> str:
        """Return the words of the history that the classifier keeps."""

        def compress(model: Any) -> str:
            text = _known_words(model.tokenizer, history)
            found = model.compress_prompt(text, rate=self.config.keep_rate, force_tokens=["\n"])
            return str(found["compressed_prompt"])

        return await with_model(_load, self.config.llmlingua_model, compress)


def _known_words(tokenizer: Any, text: str) -> str:
    """Remove what the tokenizer does not know, as the library fails on a stretch of only that."""
    found = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    special, kept, place = set(tokenizer.all_special_ids), [], 0
    for token, (start, stop) in zip(found["input_ids"], found["offset_mapping"], strict=True):
        if token in special:
            kept.append(text[place:start])
            place = stop
    return " ".join([*kept, text[place:]])


def _load(name: str) -> Any:
    from llmlingua import PromptCompressor

    if not any(family in name for family in ("bert-base-multilingual-cased", "xlm-roberta-large")):
        raise ValueError("LLMLingua-2 knows its two models by their names, and this is neither")
    # It would count in GPT-3.5's vocabulary, which it downloads, and which raises on a text that
    # holds <|endoftext|>. Its own model's vocabulary serves as well.
    with patch("tiktoken.encoding_for_model"):
        model = PromptCompressor(name, "cpu", {"trust_remote_code": False}, use_llmlingua2=True)
    model.oai_tokenizer = SimpleNamespace(
        encode=lambda word: model.tokenizer.tokenize(word) or [word]
    )
    model.tokenizer.model_max_length = sys.maxsize  # It cuts a text into pieces itself.
    return model
