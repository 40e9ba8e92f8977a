"""A model that answers single requests and has no tools: a compressor, or a prompt optimizer."""

from msgspec.structs import replace

from autocompact.config import HelperConfig
from autocompact.episode import FORMAT_VERSION, Episode, Message, Start
from autocompact.errors import Rejected, WindowExceeded
from autocompact.models.base import Policy, Reply, Session, clip

_SLACK_TOKENS = 16  # This margin allows for a text that tokenizes differently inside the template.


class Helper:
    """Makes single requests, without tools or history, to a compressor or an optimizer."""

    def __init__(self, policy: Policy, config: HelperConfig, name: str) -> None:
        """Wrap a policy. Requests under one `name` share a prefix cache."""
        self._policy, self._config, self._name = policy, config, name

    def request(self, instructions: str, text: str) -> list[Message]:
        """Return the messages of a request. A text that does not fit loses its middle."""
        counter, system = self._session().counter, Message("system", "harness", instructions)
        frame = counter.size([system, Message("user", "harness", "")]) + _SLACK_TOKENS
        room = self._config.window - self._config.reply_limit - frame
        return [system, Message("user", "harness", clip(counter, text, room))]

    def clip(self, text: str, share: float) -> str:
        """Cut out the text's middle so that it fills at most this share of a request's input."""
        room = self._config.window - self._config.reply_limit
        return clip(self._session().counter, text, int(share * room))

    async def reply(self, request: list[Message], seed: int) -> Reply:
        """Return the model's reply to the request, without tool calls or token ids."""
        try:
            reply = await self._session().reply(request, "compress", self._config.reply_limit, seed)
        except WindowExceeded as error:
            raise Rejected(f"lower the `window` of the compressor or optimizer: {error}") from None
        # The ids belong to this model's vocabulary, and must not be mistaken for the policy's.
        text = replace(reply.message, author="compressor", calls=(), native=None)
        text = replace(text, ids=None, logprobs=None, versions=None)
        return Reply(text, reply.finish, reply.usage, reply.seconds)

    def _session(self) -> Session:
        return self._policy.session(Episode(Start(FORMAT_VERSION, self._name, "", "", 0, 0, [])))
