"""The one client through which the policy, judge, compressor and optimizer reach a chat API."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from autocompact.config import JudgeConfig, PolicyConfig
from autocompact.episode import Message
from autocompact.models import chat_api, responses_api
from autocompact.models.completion import Ask, Completion
from autocompact.models.endpoint import Endpoint, Unanswered, is_openai
from autocompact.models.failures import RolesMustAlternate
from autocompact.models.request import amended

_BETWEEN = Message("assistant", "harness", "I have read the result.")


class Client:
    """Sends requests to a chat API, in the form of Chat Completions or of Responses."""

    def __init__(self, config: PolicyConfig | JudgeConfig, role: str) -> None:
        self._config, self._endpoint = config, Endpoint(config, role)
        self._api = chat_api if config.api == "chat" else responses_api
        self._alternates = False

    async def complete(self, ask: Ask, turn: int = 0) -> Completion:
        """Send a request, and return the parsed reply.

        `turn` makes the ids of tool calls unique if the provider gives none. Once a server has
        demanded alternating roles, every later request is rewritten to have them.
        """
        if not self._alternates:
            try:
                return await self._complete(ask, turn)
            except RolesMustAlternate:
                self._alternates = True
        return await self._complete(replace(ask, messages=[*_alternating(ask.messages)]), turn)

    async def close(self) -> None:
        """Close the connection to the server."""
        await self._endpoint.close()

    async def _complete(self, ask: Ask, turn: int) -> Completion:
        config = self._config
        ours = {"model": config.model, **self._api.body(ask, is_openai(config))}
        sent = {key: value for key, value in ours.items() if value is not None}
        body = amended(sent, config.request, dict.fromkeys(ours) | {"seed": ask.seed})
        answer, seconds = await self._endpoint.post(self._api.PATH, body)
        try:
            completion: Completion = self._api.read(answer, turn)
        except ValueError as error:
            raise Unanswered(f"{config.url or 'OpenAI'}: {error}") from None
        return replace(completion, seconds=seconds)


def _alternating(messages: Sequence[Message]) -> Iterator[Message]:
    """Yield the messages so that no user message follows a user message or a tool's result.

    Mistral's models require that. Adjacent user messages are joined, and a short reply is inserted
    after a tool's result.
    """
    held = messages[0]
    for message in messages[1:]:
        if held.role == message.role == "user":
            message = Message("user", "harness", f"{held.content}\n\n{message.content}")
        else:
            yield from (held, _BETWEEN) if (held.role, message.role) == ("tool", "user") else [held]
        held = message
    yield held
