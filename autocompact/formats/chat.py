"""Messages as token ids, by the model's own chat template, one piece at a time."""

import json
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jinja2
from tokenizers import Tokenizer

from autocompact.episode import Message, ToolCall, ToolSchema
from autocompact.errors import UserError
from autocompact.formats.calls import PARSERS, MalformedCall, Parser
from autocompact.hashing import digest

_OPENING = [Message("system", "harness", "s"), Message("user", "harness", "u")]
_PROBE_CALL = ToolCall("probe_tool", {"probe_key": "probe_value"}, "probe0001")
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "",
        "parameters": {"type": "object", "properties": {"probe_key": {"type": "string"}}},
    },
}


class ChatFormat:
    """A context is `opening`, then each reply's own ids, each followed by `after_reply`.

    Only the template's own text can become a control token. A control token's spelling inside
    a message is hidden while the template is rendered, and then encoded as ordinary text.
    """

    def __init__(self, tokenizer: Any, stop_ids: Sequence[int] = ()) -> None:
        self.tokenizer = tokenizer
        spec = json.loads(tokenizer.backend_tokenizer.to_str())
        added = spec["added_tokens"]
        self._controls = {t["content"]: t["id"] for t in added if t["content"].strip()}
        self.vocabulary = digest(spec["model"]["vocab"], self._controls, tokenizer.chat_template)
        spec["added_tokens"] = [t for t in added if t["content"] not in self._controls]
        self._plain = Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._numbers: dict[int, int] = {}
        self._nonce = secrets.token_hex(16)
        self._hidden = re.compile(f"{self._nonce}([0-9a-f]+)x")
        self._stub = Message("assistant", "harness", f"{self._nonce}stub")
        try:
            self._end = self._find_end()
            self.parse = self._find_parser()
            self._check_pieces()
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise self._refusal(f"cannot be rendered ({error})") from error
        self.end_id: int = self._controls[self._end]
        self.stop_ids = sorted({self.end_id, tokenizer.eos_token_id, *stop_ids} - {None})

    def opening(self, messages: Sequence[Message], tools: Sequence[ToolSchema]) -> list[int]:
        return self._encode(self._render(messages, tools))

    def after_reply(self, messages: Sequence[Message]) -> list[int]:
        """From just after a reply's end token to where the next reply begins."""
        text = self._render([*_OPENING, self._stub, *messages])
        return self._encode(text.partition(self._stub.content)[2].partition(self._end)[2])

    def reply(self, message: Message) -> list[int]:
        """The ids of a reply that this model did not sample, its end token included."""
        return self._encode(self._reply_text(message) + self._end)

    def encode_text(self, text: str) -> list[int]:
        return list(self._plain.encode(text, add_special_tokens=False).ids)

    def shared(self, ids: Sequence[int]) -> list[int]:
        """With one object for each id, contexts take a quarter of the memory and copy faster."""
        return [*map(self._numbers.setdefault, ids, ids, strict=True)]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False))

    def _reply_text(self, message: Message) -> str:
        prompt, whole = self._render(_OPENING), self._render([*_OPENING, message], prompt=False)
        if not whole.startswith(prompt):
            raise self._refusal("does not write a reply after its own generation prompt")
        return whole[len(prompt) :].rpartition(self._end)[0]

    def _render(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema] = (), prompt: bool = True
    ) -> str:
        return str(
            self.tokenizer.apply_chat_template(
                [self._hide(message.as_chat()) for message in messages],
                tools=list(tools) or None,
                add_generation_prompt=prompt,
                tokenize=False,
            )
        )

    def _hide(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control.sub(lambda m: f"{self._nonce}{m[0].encode().hex()}x", value)
        if isinstance(value, dict):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        return [self._hide(item) for item in value] if isinstance(value, list) else value

    def _encode(self, rendered: str) -> list[int]:
        ids: list[int] = []
        for index, piece in enumerate(self._control.split(rendered)):
            if index % 2:
                ids.append(self._controls[piece])
            elif piece:
                text = self._hidden.sub(lambda m: bytes.fromhex(m[1]).decode(), piece)
                ids += self.encode_text(text)
        return ids

    def _find_end(self) -> str:
        text = self._render([*_OPENING, self._stub], prompt=False)
        end = self._control.search(text.partition(self._stub.content)[2])
        if end is None:
            raise self._refusal("does not end a reply with a control token")
        return end[0]

    def _find_parser(self) -> Parser:
        text = self._reply_text(Message("assistant", "harness", "", (_PROBE_CALL,)))
        if "probe_value" not in text or "probe_tool" not in self._render(_OPENING, [_PROBE_TOOL]):
            raise self._refusal("drops tools or tool calls")
        for parse in PARSERS:
            with suppress(MalformedCall):
                calls = parse(text, [_PROBE_TOOL])[1]
                if calls == [ToolCall(_PROBE_CALL.name, _PROBE_CALL.arguments)]:
                    return parse
        raise self._refusal("writes tool calls in neither Qwen3-Coder's XML nor Hermes JSON")

    def _check_pieces(self) -> None:
        """Piece by piece must give what the tokenizer gives for the whole conversation."""
        reply = Message("assistant", "harness", "", (_PROBE_CALL,))
        results = [Message("tool", "tool", "probe_result", call_id=_PROBE_CALL.id)]
        text = self._render([*_OPENING, reply, *results], [_PROBE_TOOL])
        if "probe_result" not in text:
            raise self._refusal("drops tool results")
        whole = self.tokenizer.encode(text, add_special_tokens=False)
        tail = [self._controls[self._end], *self.after_reply(results)]
        if self._encode(text) != whole or whole[-len(tail) :] != tail:
            raise self._refusal("gives other tokens turn by turn than for a whole conversation")

    def _refusal(self, fault: str) -> UserError:
        return UserError(
            f"the chat template of {self.tokenizer.name_or_path} {fault}: "
            "supply another with policy.template (policy.template=hermes is bundled)"
        )
