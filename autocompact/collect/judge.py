"""A judge rules on each proposal before anything runs, within the protocol of judge/."""

import pkgutil
import runpy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from autocompact.agent.loop import Reviewer
from autocompact.agent.tools import check_call
from autocompact.config import JudgeConfig
from autocompact.episode import Episode, Exchange, Message, ReviewPoint, ToolCall
from autocompact.errors import InfrastructureError, UserError
from autocompact.prompts import SUMMARY_HEADING


@dataclass(frozen=True)
class Verdict:
    """With neither content nor calls it keeps the proposal; otherwise they replace it."""

    reason: str
    content: str = ""
    calls: tuple[ToolCall, ...] = ()


class Judge(Protocol):
    async def review(
        self, point: ReviewPoint, context: Sequence[Message], proposal: Message
    ) -> Verdict:
        """`context` is exactly what the policy saw when it made the proposal."""


def load_reviewer(config: JudgeConfig) -> Reviewer:
    assert config.rules
    source, _, name = config.rules.rpartition(":")
    try:
        in_file = source.endswith(".py")
        judge = runpy.run_path(source)[name] if in_file else pkgutil.resolve_name(config.rules)
    except (OSError, ImportError, KeyError, AttributeError, ValueError) as error:
        raise UserError(f"judge.rules: cannot load {config.rules} ({error!r})") from error
    if not hasattr(judge, "review"):
        raise UserError(f"judge.rules: {config.rules} is not a class with a `review` method")
    return reviewer(judge(), config.continuation_turns)


def reviewer(judge: Judge, continuation_turns: int) -> Reviewer:
    async def review(
        episode: Episode, exchange: Exchange
    ) -> tuple[ReviewPoint, str, Message | None]:
        point: ReviewPoint = "trigger"
        since = episode.steps_since_compaction
        if exchange.call.purpose == "summary":
            point = "summary"
        elif since is not None and since < continuation_turns:
            point = "continuation"
        proposal = exchange.reply
        verdict = await judge.review(point, episode.resolve(exchange.call.context), proposal)
        if not (verdict.content or verdict.calls) or _repeats(verdict, proposal):
            return point, verdict.reason, None
        if fault := _breach(point, verdict, episode):
            raise InfrastructureError(f"the judge broke the protocol: {fault}")
        return point, verdict.reason, Message("assistant", "judge", verdict.content, verdict.calls)

    return review


def _repeats(verdict: Verdict, proposal: Message) -> bool:
    calls = tuple(ToolCall(call.name, call.arguments) for call in proposal.calls)
    return not proposal.problem and (verdict.content, verdict.calls) == (proposal.content, calls)


def _breach(point: ReviewPoint, verdict: Verdict, episode: Episode) -> str | None:
    if point == "summary":
        well_formed = verdict.content.startswith(SUMMARY_HEADING) and not verdict.calls
        return None if well_formed else f"a summary is text that starts with {SUMMARY_HEADING}"
    if point == "trigger" and [call.name for call in verdict.calls] != ["compact"]:
        return "an action may be replaced by compact() alone"
    if not verdict.calls:
        return "a corrected action must call a tool"
    return next(filter(None, (check_call(c, episode.start.tools) for c in verdict.calls)), None)
