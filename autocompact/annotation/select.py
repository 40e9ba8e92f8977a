"""Turns a judged episode into SFT examples, leaving out what should not be imitated.

A segment is a part of an episode in which the context only grows. Each gives one example, so that
no token is trained twice.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from msgspec import UNSET

from autocompact.config.prompts import SUMMARY_HEADING
from autocompact.episode import (
    Compaction,
    Episode,
    Exchange,
    Message,
    ReviewPoint,
    Step,
    kind_of,
    only_compacts,
)
from autocompact.models.formats.calls import split_at_call
from autocompact.records.examples import Call, Example, Function, Turn
from autocompact.records.segments import split_exchanges, with_ids

# The reasons for which a segment or a reply is left out.
Drop = Literal[
    "unfinished_episode",
    "summary_loop",
    "off_track_continuation",
    "malformed_request",
    "malformed_summary",
    "nothing_to_train",
]


@dataclass(frozen=True)
class Dropped:
    """An example or a single reply that is not trained on, and the reason."""

    example: str
    reason: Drop
    turn: int | None = None  # The reply that is left out, or None for the whole example.


@dataclass(frozen=True)
class Kept:
    """A segment that becomes an example, and those of its exchanges that are trained on."""

    example: str
    segment: Sequence[Exchange]
    trained: Sequence[Exchange]


def select(episode: Episode) -> Iterator[Example | Dropped]:
    """Yield the episode's examples, and a record of each segment or reply that is left out."""
    for found in sift(episode):
        yield as_example(episode, found) if isinstance(found, Kept) else found


def sift(episode: Episode) -> Iterator[Kept | Dropped]:
    """Decide which of the episode's segments and replies are kept, and which are dropped."""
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


def as_example(episode: Episode, kept: Kept) -> Example:
    """Return a kept segment as an example, with token ids and masks if the episode has ids."""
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
    """Yield the messages in OpenAI's form, giving an id to each call that has none."""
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


def reply_fault(exchange: Exchange) -> Drop | None:
    """Return why a reply is not trained on, or None if it is.

    Such a reply stays in the context, since later replies were conditioned on it.
    """
    reply, result = exchange.reply, exchange.result
    if isinstance(result, Compaction):
        calls = reply.calls or split_at_call(reply.content)[1]
        has_heading = reply.content.lstrip().startswith(SUMMARY_HEADING)
        whole = result.accepted and has_heading and not (reply.problem or calls)
        return None if whole else "malformed_summary"
    return None if isinstance(result, Step) and not result.invalid else "malformed_request"


def segment_fault(
    episode: Episode, earlier: Sequence[Exchange], segment: Sequence[Exchange]
) -> Drop | None:
    """Return why the whole segment is left out, or None if it is kept."""
    if episode.outcome == "error":
        return "unfinished_episode"
    if earlier and isinstance(earlier[-1].result, Compaction):
        if segment[0].call.purpose == "summary" or only_compacts(segment[0].reply):
            return "summary_loop"
        if _off_track(earlier, segment):
            return "off_track_continuation"
    return None


def _off_track(earlier: Sequence[Exchange], segment: Sequence[Exchange]) -> bool:
    """Return whether the first actions after a compaction are off track or only repeat old ones.

    The judge cannot see what was compacted away, so the repeats are found here.
    """
    first = [e for e in segment if e.review and e.review.point == "continuation"]
    if any(exchange.review and exchange.review.off_track for exchange in first):
        return True
    done: set[str] = set()  # The calls that were made since the files last changed.
    for exchange in earlier:
        if _changed_files(exchange):
            done.clear()
        elif not reply_fault(exchange):
            done |= _calls(exchange)
    return bool(first) and all(
        exchange.reply.calls and _calls(exchange) <= done and not _changed_files(exchange)
        for exchange in first
    )


def _calls(exchange: Exchange) -> set[str]:
    return {f"{call.name}{sorted(call.arguments.items())}" for call in exchange.reply.calls}


def _changed_files(exchange: Exchange) -> bool:
    return isinstance(exchange.result, Step) and exchange.result.changed_files
