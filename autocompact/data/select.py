"""A judged episode as examples: one for each segment, so that no token is trained twice."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

from msgspec import UNSET

from autocompact.agent.window import calls_compact
from autocompact.data.examples import Call, Example, Function, Turn
from autocompact.data.filters import Drop, reply_fault, segment_fault
from autocompact.data.segments import split_exchanges, with_ids
from autocompact.episode import Episode, Exchange, Message, ReviewPoint


@dataclass(frozen=True)
class Dropped:
    example: str
    reason: Drop
    turn: int | None = None  # The one reply that is not trained on. None: the whole example.


@dataclass(frozen=True)
class Kept:
    example: str
    segment: Sequence[Exchange]
    trained: Sequence[Exchange]


def select(episode: Episode) -> Iterator[Example | Dropped]:
    for found in sift(episode):
        yield as_example(episode, found) if isinstance(found, Kept) else found


def sift(episode: Episode) -> Iterator[Kept | Dropped]:
    done = 0
    for number, segment in enumerate(split_exchanges(episode)):
        name, earlier = f"{episode.start.id}#{number}", episode.exchanges[:done]
        done += len(segment)
        if fault := segment_fault(episode, earlier, segment):
            yield Dropped(name, fault)
            continue
        trained = []
        for turn, exchange in enumerate(segment, len(earlier) + 1):
            if fault := reply_fault(exchange):
                yield Dropped(name, fault, turn)
            else:
                trained.append(exchange)
        if trained:
            yield Kept(name, segment, trained)
        else:
            yield Dropped(name, "nothing_to_train")


def kind_of(exchange: Exchange) -> ReviewPoint | None:
    """What a reply teaches about compaction."""
    if exchange.call.purpose == "summary":
        return "summary"
    if calls_compact(exchange.reply):
        return "trigger"
    return "continuation" if exchange.review and exchange.review.point == "continuation" else None


def as_example(episode: Episode, kept: Kept) -> Example:
    segment, trained = kept.segment, kept.trained
    messages = [*episode.resolve(segment[-1].call.context), segment[-1].reply]
    replies, kinds = {exchange.reply for exchange in trained}, set(map(kind_of, trained))
    example = Example(
        id=kept.example,
        task=episode.start.task,
        outcome=episode.outcome,
        kinds=[kind for kind in get_args(ReviewPoint) if kind in kinds],
        messages=list(_turns(messages, replies)),
        tools=episode.start.tools,
    )
    if episode.start.vocabulary:
        tokens = with_ids(segment)
        example.input_ids, example.ids_for = (
            tokens.ids,
            example.fingerprint(episode.start.vocabulary),
        )
        example.loss_mask = tokens.mask(replies)
        example.correction_mask = tokens.mask({r for r in replies if r.author == "judge"})
    return example


def _turns(messages: Sequence[Message], trained: set[Message]) -> Iterator[Turn]:
    """Calls that were parsed from tokens have no ids, and OpenAI's form needs them."""
    unanswered: list[str] = []
    for place, message in enumerate(messages):
        calls = [
            Call(
                id=call.id or f"call_{place}_{index}", function=Function(call.name, call.arguments)
            )
            for index, call in enumerate(message.calls)
        ]
        unanswered = [call.id for call in calls] or unanswered
        answers = unanswered.pop(0) if message.role == "tool" else None
        loss, corrected = message in trained, message.author == "judge"
        parts = message.role, message.content, calls or None, answers, loss, corrected
        yield Turn(*parts, reasoning_content=message.reasoning or UNSET)
