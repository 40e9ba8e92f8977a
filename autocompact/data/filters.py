"""Which replies of a judged episode must not be imitated, and why."""

from collections.abc import Sequence
from typing import Literal

from autocompact.agent.window import only_compacts
from autocompact.episode import Compaction, Episode, Exchange, Step
from autocompact.formats.calls import split_at_call
from autocompact.prompts import SUMMARY_HEADING

Drop = Literal[
    "unfinished_episode",
    "summary_loop",
    "off_track_continuation",
    "malformed_request",
    "malformed_summary",
    "nothing_to_train",
]


def reply_fault(exchange: Exchange) -> Drop | None:
    """Such a reply stays in the context, since later replies were made from it."""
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
    """A fault for which the whole segment is left out."""
    if episode.outcome == "error":
        return "unfinished_episode"
    if earlier and isinstance(earlier[-1].result, Compaction):
        if segment[0].call.purpose == "summary" or only_compacts(segment[0].reply):
            return "summary_loop"
        if _off_track(earlier, segment):
            return "off_track_continuation"
    return None


def _off_track(earlier: Sequence[Exchange], segment: Sequence[Exchange]) -> bool:
    """The judge cannot see what was compacted away, so repeats of it are found here."""
    first = [e for e in segment if e.review and e.review.point == "continuation"]
    if any(exchange.review and exchange.review.off_track for exchange in first):
        return True
    done: set[str] = set()  # Since the files last changed.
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
