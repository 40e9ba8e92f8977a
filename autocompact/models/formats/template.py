"""A model's chat template and tokenizer, used so that text never becomes a control token."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Tokenizer

from autocompact.episode import Message, ToolSchema
from autocompact.utils.hashing import digest

# Templates differ in which of these fields they read, so all are set.
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class Template:
    """Renders messages as text, and encodes that text.

    A control token's spelling inside a message is hidden while the template is rendered, and is
    then encoded as ordinary text.
    """

    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        """Wrap a tokenizer. `options` are the template's variables, such as `enable_thinking`."""
        self._tokenizer, self._options = tokenizer, options
        spec = json.loads(tokenizer.backend_tokenizer.to_str())
        added = spec["added_tokens"]
        self.controls = {t["content"]: t["id"] for t in added if t["content"].strip()}
        parts = spec["model"]["vocab"], self.controls, tokenizer.chat_template
        self.vocabulary = digest(*parts, options) if options else digest(*parts)
        spec["added_tokens"] = [t for t in added if t["content"] not in self.controls]
        self._plain = Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))
        longest_first = sorted(self.controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._nonce = secrets.token_hex(16)
        self._hidden = re.compile(f"{self._nonce}([0-9a-f]+)x")

    def render(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema] = (), prompt: bool = True
    ) -> str:
        """Render messages as text. `prompt` adds the generation prompt, which opens a reply."""
        chats = [
            message.as_chat()
            | dict.fromkeys(_REASONING_FIELDS if message.reasoning else (), message.reasoning)
            for message in messages
        ]
        return str(
            self._tokenizer.apply_chat_template(
                self.hide(chats),
                tools=list(tools) or None,
                add_generation_prompt=prompt,
                tokenize=False,
                **self._options,
            )
        )

    def hide(self, value: Any) -> Any:
        """Replace each control token's spelling in the value with a code that `encode` undoes."""
        if isinstance(value, str):
            return self._control.sub(lambda m: f"{self._nonce}{m[0].encode().hex()}x", value)
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return [self.hide(item) for item in value] if isinstance(value, list) else value

    def encode(self, rendered: str) -> list[int]:
        """Return the ids of rendered text. Hidden control tokens are encoded as ordinary text."""
        ids: list[int] = []
        for index, piece in enumerate(self._control.split(rendered)):
            if index % 2:
                ids.append(self.controls[piece])
            elif piece:
                text = self._hidden.sub(lambda m: bytes.fromhex(m[1]).decode(), piece)
                ids += self.encode_text(text)
        return ids

    def encode_text(self, text: str) -> list[int]:
        """Encode text in which nothing is a control token."""
        return list(self._plain.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of the ids, with their control tokens."""
        return str(self._tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False))

    def controls_in(self, rendered: str) -> list[str]:
        """Return the control tokens in rendered text, in order."""
        return self._control.findall(rendered)
