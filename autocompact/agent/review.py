"""What a conversation asks a judge before a proposal is acted on, and what it gets back."""

from collections.abc import Awaitable, Callable

from msgspec import Struct

from autocompact.episode import Episode, Exchange, Message, ReviewPoint, ToolCall, ToolSchema


class Question(Struct, frozen=True):
    """All that a judge can know: what the policy saw, and what it proposes."""

    episode: str
    turn: int
    tools: list[ToolSchema]
    context: list[Message]
    earlier_points: list[ReviewPoint | None]  # Where each message of the context was reviewed.
    proposal: Message
    point: ReviewPoint
    sizes: list[int | None]  # For each message and the proposal: the tokens that its author saw.


class Verdict(Struct, frozen=True, omit_defaults=True):
    """A judge's ruling on one proposal.

    With neither `content` nor `calls`, it keeps the proposal. Otherwise they replace it.
    """

    reason: str  # It is stored and shown in the report, and never trained on.
    content: str = ""  # A corrected summary, or the text before corrected calls.
    calls: tuple[ToolCall, ...] = ()  # A corrected action, such as `(ToolCall("compact"),)`.
    off_track: bool = False  # It marks a continuation that no correction would mend.

    @property
    def corrects(self) -> bool:
        """Whether the verdict replaces the proposal."""
        return bool(self.content or self.calls)


type Reviewer = Callable[[Question], Awaitable[Verdict]]


def question(episode: Episode, exchange: Exchange, continuation_turns: int) -> Question:
    """Return the question about the episode's latest reply."""
    point: ReviewPoint = "trigger"
    since = episode.steps_since_compaction
    if exchange.call.purpose == "summary":
        point = "summary"
    elif since is not None and since < continuation_turns:
        point = "continuation"
    context = episode.resolve(exchange.call.context)
    points = {each.reply: each.review.point for each in episode.exchanges if each.review}
    sizes = {each.reply: each.call.usage.input for each in episode.exchanges}
    return Question(
        episode=episode.start.id,
        turn=len(episode.exchanges),
        tools=episode.start.tools,
        context=context,
        earlier_points=[points.get(message) for message in context],
        proposal=exchange.reply,
        point=point,
        sizes=[sizes.get(message) for message in (*context, exchange.reply)],
    )
