"""A policy behind a chat API. It gives no token ids, so sizes are estimates."""

import logging
from collections.abc import Sequence
from contextlib import suppress

from msgspec import structs

from autocompact.config import PolicyConfig
from autocompact.episode import Episode, Finish, Message, Purpose, Usage
from autocompact.errors import InfrastructureError, Rejected
from autocompact.models.base import Reply
from autocompact.models.client import Client
from autocompact.models.completion import Ask, Completion, call_id, text_of
from autocompact.models.estimate import Estimator
from autocompact.models.formats.calls import MalformedCall, parse_hermes, parse_xml, split_at_call
from autocompact.models.formats.reasoning import closes_reasoning

log = logging.getLogger(__name__)

_BROKEN_ENDINGS = ("abort", "error", "failed", "cancelled", "insufficient_system_resource")
_IN_A_ROW = 3  # This many replies in a row with the same defect are blamed on the server.


class ChatPolicy:
    """A policy that sends messages to an OpenAI-compatible chat API."""

    vocabulary = None

    def __init__(self, config: PolicyConfig, role: str = "policy") -> None:
        self.config, self.role, self.client = config, role, Client(config, role)
        self._has_warned = False

    def session(self, episode: Episode) -> ChatSession:
        """Return a session that sends this episode's requests through the shared client."""
        return ChatSession(self, episode)

    def check_limit(self, usage: Usage, max_tokens: int) -> None:
        """Warn once if the server ignores the field that limits a reply, as DeepSeek's does."""
        if usage.output - usage.reasoning > 2 * max_tokens and not self._has_warned:
            self._has_warned = True
            log.warning(
                "a reply has %d tokens, where %d were allowed. Try '%s.request=%s'",
                *(usage.output, max_tokens, self.role, "{max_tokens: $max_completion_tokens}"),
            )

    async def close(self) -> None:
        """Close the connection to the server."""
        await self.client.close()


class ChatSession:
    """One episode's requests to a chat API."""

    def __init__(self, policy: ChatPolicy, episode: Episode) -> None:
        self._policy, self._episode = policy, episode
        self.counter = Estimator(episode)

    def adopt(self, correction: Message) -> Message:
        """Give an id to each tool call of the correction, as chat APIs require."""
        turn = len(self._episode.messages)
        calls = [
            structs.replace(call, id=call_id(turn, place))
            for place, call in enumerate(correction.calls)
        ]
        return structs.replace(correction, calls=tuple(calls))

    def given(self, context: Sequence[Message], message: Message) -> Reply:
        """Return the message as a reply, with estimated token counts."""
        message = self.adopt(message)
        return Reply(message, "stop", self.counter.usage(context, message), 0.0)

    async def reply(
        self, context: Sequence[Message], purpose: Purpose, max_tokens: int, seed: int
    ) -> Reply:
        """Request a reply. The model may call tools only if the purpose is an action."""
        config, tools = self._policy.config, self._episode.start.tools
        # Reasoning models refuse sampling fields, so they are sent only where the recipe sets them.
        ask = Ask(
            messages=context,
            max_tokens=max_tokens,
            tools=tools,
            may_call=purpose == "action",
            temperature=config.temperature,
            top_p=config.top_p,
            seed=seed % 2**31,
            provider_wrote=[reply.native for reply in self._own_replies() if reply.native],
        )
        completion = await self._policy.client.complete(ask, len(self._episode.messages))
        message = self._checked(completion, purpose)
        usage = self.counter.usage(context, message, completion.usage)
        self._policy.check_limit(completion.usage or Usage(0, 0), max_tokens)
        finish: Finish = "length" if completion.ending == "length" else "stop"
        return Reply(message, finish, usage, completion.seconds)

    def _own_replies(self) -> list[Message]:
        """Return the policy's replies so far, with those that the judge discarded."""
        calls = (exchange.call for exchange in self._episode.exchanges)
        return [self._episode.messages[call.reply] for call in calls if call.purpose != "compress"]

    def _checked(self, completion: Completion, purpose: Purpose) -> Message:
        """Return the reply, or raise if it shows a server fault, which must not be scored."""
        message, ending, role = completion.message, completion.ending, self._policy.role
        if ending.startswith("content_filter"):
            raise InfrastructureError("the provider's content filter ended a reply")
        if ending in _BROKEN_ENDINGS:
            raise InfrastructureError(f"the endpoint ended a reply with `{ending}`")
        own = self._own_replies()
        if ending == "length" and not message.reasoning and any(map(_began_in_reasoning, own)):
            return structs.replace(message, content="", reasoning=message.content, native=None)
        # A probe's reply may be sent back with no tool result after it, so it must hold no call.
        if purpose == "probe" and message.calls:
            return structs.replace(message, calls=(), problem="It called a tool.", native=None)
        latest = [*own[1 - _IN_A_ROW :], message]
        if purpose != "action" or len(latest) < _IN_A_ROW:
            return message
        if not any(m.content.strip() or m.calls or m.reasoning or m.problem for m in latest):
            raise Rejected(
                f"{_IN_A_ROW} replies in a row were empty: check {role}.model, and the server's "
                "chat template and tool-call parser"
            )
        if all(map(self._is_unparsed_call, latest)) and not any(m.calls for m in own):
            raise Rejected(
                "the model's calls arrive as text: start the server with this model's tool-call "
                "parser (vLLM: --enable-auto-tool-choice --tool-call-parser; llama-server: --jinja)"
            )
        return message

    def _is_unparsed_call(self, message: Message) -> bool:
        """Return whether the reply's text holds a tool call that the server failed to parse.

        A call that the right parser could not read either is the model's fault, and does not count.
        """
        written = "" if message.calls or message.problem else split_at_call(message.content)[1]
        if "<arg_key>" in written or not written.lstrip().startswith(("<tool_call>", "<function=")):
            return bool(written)
        for parse in (parse_xml, parse_hermes):
            with suppress(MalformedCall):
                if parse(written, self._episode.start.tools)[1]:
                    return True
        return False


def _began_in_reasoning(reply: Message) -> bool:
    """Return whether the reply shows that the server's prompt opens a block of reasoning."""
    return closes_reasoning(text_of((reply.native or {}).get("content")))
