"""Converts messages to token ids and back, one turn at a time, by the model's chat template."""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from msgspec.structs import replace

from autocompact.episode import CUT_OFF, Message, ToolCall, ToolSchema
from autocompact.errors import UserError
from autocompact.models.formats import families
from autocompact.models.formats.reasoning import CLOSE, OPEN, split_reasoning
from autocompact.models.formats.template import Template

_OPENING = [Message("system", "harness", "s"), Message("user", "harness", "u")]
_PROBE_CALL = ToolCall("probe_tool", {"probe_key": "probe_value"}, "probe0001")
_PROBE_REPLY = Message("assistant", "harness", "", (_PROBE_CALL,))
_PROBE_RESULT = Message("tool", "tool", "probe_result", call_id=_PROBE_CALL.id)
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "",
        "parameters": {"type": "object", "properties": {"probe_key": {"type": "string"}}},
    },
}
_CHATML = "<|im_start|>"
_AWAITS_RESULT = "<|eom_id|>"  # Llama may end a call with it, though its template never does.


class ChatFormat:
    """A model's chat format: how its messages are encoded, and how its replies are parsed.

    A context's ids are those of `opening`, and then each reply's own ids followed by those of
    `after_reply`. The format is learned by rendering small test conversations (probes), and a
    template that cannot be followed raises `UserError`.
    """

    def __init__(
        self, tokenizer: Any, stop_ids: Sequence[int] = (), options: Mapping[str, Any] = {}
    ) -> None:
        self.tokenizer, self._template = tokenizer, Template(tokenizer, options)
        self.vocabulary = self._template.vocabulary
        self.encode_text, self.decode = self._template.encode_text, self._template.decode
        self._numbers: dict[int, int] = {}
        self._mark = secrets.token_hex(16)  # This stands for a reply's text in a rendering.
        try:
            self._probe(stop_ids)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise self._refusal(f"cannot be rendered ({error})") from error

    def opening(self, messages: Sequence[Message], tools: Sequence[ToolSchema]) -> list[int]:
        """Return the ids of the messages before the first reply, with the generation prompt."""
        return self._template.encode(self._template.render(messages, tools))

    def reply(self, message: Message) -> list[int]:
        """Return the ids of a reply that this model did not sample, with its end token."""
        if message.calls[1:] and not self.parallel_calls:
            raise ValueError("the model's format has room for one call in a reply")
        text, end = self._reply_text(message), self._call_end if message.calls else self._text_end
        return self._template.encode((text.rpartition(end)[0] if self._closes else text) + end)

    def after_reply(
        self, reply: Message, messages: Sequence[Message], last_id: int | None = None
    ) -> list[int]:
        """Return the ids from a reply's end to where the next reply begins.

        `last_id` is the reply's last token, if it was sampled. A reply that did not end its turn
        gets the end token here, where it is not trained.
        """
        tail = self._after_mark(self._turn(reply, messages))
        end = self._any_end.search(tail)
        ids = self._template.encode(tail[end.start() :] if end else tail)
        ended = last_id is None or last_id in (self._end_ids if self._closes else ids[:1])
        return ids[1:] if end and ended else ids

    def read(self, ids: list[int], tools: Sequence[ToolSchema]) -> Message:
        """Parse sampled ids into a message. Tool calls inside its reasoning are ignored."""
        reasoning, answer = self._split(ids)
        parsed = self._parse(answer, tools)
        reasoning = reasoning or parsed.reasoning
        as_text = Message("assistant", "policy", parsed.text, reasoning=reasoning)
        if ids[-1] not in self.stop_ids:
            return replace(as_text, problem=CUT_OFF)
        if not tools:  # With no tools on offer, anything like a call is only a quotation.
            return as_text
        if parsed.fault or (parsed.calls[1:] and not self.parallel_calls):
            fault = parsed.fault or "Make one call in each reply."
            return replace(as_text, problem=f"Nothing ran. {fault}")
        return replace(as_text, content=parsed.prose, calls=parsed.calls)

    def shared(self, ids: Sequence[int]) -> list[int]:
        """Return the ids with one shared `int` object for each value.

        Contexts then take a quarter of the memory, and are copied faster.
        """
        return [*map(self._numbers.setdefault, ids, ids, strict=True)]

    def _split(self, ids: list[int]) -> tuple[str, list[int]]:
        """Return the reasoning, and the ids of the answer."""
        stop = ids[-1:] if ids[-1] in self.stop_ids else []
        text = self.decode(ids[: len(ids) - len(stop)])
        if not (self.opens_reasoning or text.lstrip().startswith(OPEN)):
            return "", ids
        # If the closing tag is a control token, the same characters as text do not end reasoning.
        if (close := self._template.controls.get(CLOSE)) is not None:
            end = ids.index(close) if close in ids else len(ids) - len(stop)
            reasoning = self.decode(ids[:end]).strip().removeprefix(OPEN).strip()
            return reasoning, ids[end + 1 :]
        reasoning, answer = split_reasoning(text, opened=True)
        return reasoning, self._template.encode(answer) + stop

    def _reply_text(self, message: Message) -> str:
        """Return what the template writes for the message after its generation prompt."""
        render, [message] = self._template.render, self._with_ids([message])
        try:
            whole = render([*_OPENING, message], prompt=False)
        except jinja2.TemplateError:
            if not (message.reasoning and message.content):
                raise
            # In a reply with a call, gpt-oss has only one field for the reasoning and the text.
            both = f"{message.reasoning}\n\n{message.content}"
            return self._reply_text(replace(message, reasoning=both, content=""))
        if whole.startswith(prompt := render(_OPENING)):
            return whole[len(prompt) :]
        if self.opens_reasoning and whole.startswith(head := prompt.rpartition(OPEN)[0]):
            answer = whole[len(head) :].removeprefix(CLOSE)
            return f"{self._template.hide(message.reasoning)}{CLOSE}{answer}"
        if message.reasoning:  # The prompt has switched reasoning off.
            return self._reply_text(replace(message, reasoning=""))
        raise self._refusal("does not write a reply after its own generation prompt")

    def _turn(self, reply: Message, messages: Sequence[Message]) -> list[Message]:
        """Return the turn with the mark in place of the reply's text.

        The calls keep their names, because a template may need them to render the results.
        """
        results = sum(message.role == "tool" for message in messages)
        calls = (reply.calls or (_PROBE_CALL,) * results)[: results if self.parallel_calls else 1]
        if not (calls and results):
            return [Message("assistant", "harness", self._mark), *messages]
        marked = [ToolCall(call.name, {}, call.id) for call in calls]
        marked[-1] = replace(marked[-1], arguments={"probe_key": self._mark})
        return self._with_ids([Message("assistant", "harness", "", tuple(marked)), *messages])

    def _with_ids(self, turn: Sequence[Message]) -> list[Message]:
        """Return the turn with call ids that hold the tool's name, if the template needs that.

        Kimi's template identifies a call and its result by the call's id alone.
        """
        reply, *rest = turn
        if not self._named_by_id:
            return [*turn]
        calls = tuple(
            call
            if call.id.partition(":")[0].endswith(call.name)
            else replace(call, id=f"functions.{call.name}:{place}")
            for place, call in enumerate(reply.calls)
        )
        results = [replace(m, call_id=call.id) for m, call in zip(rest, calls, strict=False)]
        return [replace(reply, calls=calls), *results, *rest[len(results) :]]

    def _after_mark(self, turn: Sequence[Message], prompt: bool = True) -> str:
        """Render the turn, and return the text that follows the mark."""
        return self._template.render([*_OPENING, *turn], prompt=prompt).partition(self._mark)[2]

    def _probe(self, stop_ids: Sequence[int]) -> None:
        """Learn the template's end tokens, its parser and its abilities from small renderings."""
        template = self._template
        prompt = template.render(_OPENING, [_PROBE_TOOL])
        if _CHATML in prompt and _CHATML not in template.controls:
            raise self._refusal(f"is written for {_CHATML}, which this model's vocabulary lacks")
        self.opens_reasoning = prompt.rstrip().endswith(OPEN)
        self._named_by_id, self.parallel_calls = False, True
        if "probe_tool" not in prompt or "probe_value" not in self._reply_text(_PROBE_REPLY):
            raise self._refusal("drops tools or tool calls")
        self._named_by_id = "probe_tool" not in self._reply_text(_PROBE_REPLY)
        self._find_ends()
        ends = {template.controls[end] for end in (self._text_end, self._call_end)}
        self.end_id: int = template.controls[self._text_end]
        self.stop_ids = sorted({*ends, self.tokenizer.eos_token_id, *stop_ids} - {None})
        self._find_parser()
        self.parallel_calls = self._takes_two_calls()
        thought = Message("assistant", "harness", "a", reasoning=self._mark)
        self.has_reasoning = self._mark in self._reply_text(thought)
        self._check_pieces()

    def _find_ends(self) -> None:
        """Find the tokens with which the model ends a reply without a call, and one with."""
        text = self._turn(_PROBE_REPLY, [Message("user", "harness", "u")])
        call = self._turn(_PROBE_REPLY, [_PROBE_RESULT])
        controls_in = self._template.controls_in
        text_last, call_last = (controls_in(self._after_mark(t[:1], False)) for t in (text, call))
        text_then, call_then = (controls_in(self._after_mark(turn)) for turn in (text, call))
        # GLM has no end token. Its model stops by opening the next turn.
        self._closes = bool(text_last)
        ends = text_last[:1] + call_last[-1:]
        if not self._closes:
            ends = text_then[:1] + call_then[len(call_last) :][:1]
        if len(ends) < 2:
            raise self._refusal("does not end a reply with a control token")
        self._text_end, self._call_end = ends
        ends += text_then[:1]  # gpt-oss ends an earlier reply with a different token.
        self._any_end = re.compile("|".join(map(re.escape, ends)))
        self._end_ids = {self._template.controls.get(end) for end in (*ends, _AWAITS_RESULT)}

    def _find_parser(self) -> None:
        """Choose the first parser that reads back a call as the template wrote it."""
        answer = self._split(self.reply(_PROBE_REPLY))[1]
        candidates = families.parsers(self.tokenizer, self._template.controls, self.stop_ids)
        for family, parse in candidates:
            calls = [(call.name, call.arguments) for call in parse(answer, [_PROBE_TOOL]).calls]
            if calls == [(_PROBE_CALL.name, _PROBE_CALL.arguments)]:
                self.family, self._parse = family, parse
                return
        raise self._refusal("writes tool calls in a form that no parser here reads")

    def _takes_two_calls(self) -> bool:
        second = ToolCall("probe_tool", {"probe_key": self._mark}, "probe0002")
        try:
            return self._mark in self._reply_text(
                replace(_PROBE_REPLY, calls=(_PROBE_CALL, second))
            )
        except jinja2.TemplateError:
            return False

    def _check_pieces(self) -> None:
        """Refuse a template whose ids differ between encoding by turn and encoding all at once."""
        turn = self._with_ids([_PROBE_REPLY, _PROBE_RESULT])
        text = self._template.render([*_OPENING, *turn], [_PROBE_TOOL])
        if "probe_result" not in text:
            raise self._refusal("drops tool results")
        whole = self.tokenizer.encode(text, add_special_tokens=False)
        tail = self.reply(_PROBE_REPLY)[-1:] + self.after_reply(_PROBE_REPLY, [_PROBE_RESULT])
        if self._template.encode(text) != whole or whole[-len(tail) :] != tail:
            raise self._refusal("gives other tokens turn by turn than for a whole conversation")

    def _refusal(self, fault: str) -> UserError:
        """Return the error for a template that cannot be used, with what the user can do."""
        ways = ["policy.backend=chat evaluates and collects with any model that a server runs"]
        if _CHATML in self._template.controls:
            ways.append("policy.template=hermes gives this model a format for tools")
        elif not families.has_library():
            ways.append("the `formats` extra adds GLM, DeepSeek, Kimi, gpt-oss and Llama")
        return UserError(
            f"the chat template of {self.tokenizer.name_or_path} {fault}, so the model cannot run "
            f"on token ids: {'; '.join(ways)}. docs/models.md lists the formats that work"
        )
