"""The rules of the judging protocol that code can check, whoever the judge is."""

import re
from collections.abc import Callable, Mapping

from autocompact.agent.review import Question, Verdict
from autocompact.config import ContextConfig
from autocompact.config.prompts import SUMMARY_HEADING
from autocompact.episode import Message, ToolCall
from autocompact.models.formats.calls import split_at_call
from autocompact.tools.base import check_call

COMPACT = (ToolCall("compact"),)
SUMMARY_PARTS = ("findings", "ruled_out", "files_changed", "left_to_verify", "next_action")
_CALL_TAG = re.compile(r"</?tool_call>|<function=|</function>")


def summary_text(parts: Mapping[str, str]) -> str:
    """Join a summary's parts under their headings. Raise ValueError if a part is empty."""
    lines = [SUMMARY_HEADING]
    for name in SUMMARY_PARTS:
        if not parts.get(name, "").strip():
            raise ValueError(f"the summary's `{name}` is empty")
        lines += ["", f"## {name.replace('_', ' ').capitalize()}", parts[name].strip()]
    return "\n".join(lines)


class Rules:
    """Checks that a verdict keeps to the protocol, and that the policy could write its reply."""

    def __init__(
        self, context: ContextConfig, count: Callable[[str], int], parallel_calls: bool = True
    ) -> None:
        """Take `count`, which measures text in the policy's tokens, and the policy's limits.

        `parallel_calls` is false for a chat format that allows only one call in a reply.
        """
        self.context, self._count, self._parallel_calls = context, count, parallel_calls

    def checked(self, question: Question, verdict: Verdict) -> Verdict:
        """Return the verdict, or raise ValueError if it breaks the protocol.

        A correction that changes nothing is returned as an approval.
        """
        if not verdict.reason.strip():
            raise ValueError("a verdict needs a reason")
        if verdict.off_track and (question.point != "continuation" or verdict.corrects):
            raise ValueError("only a continuation that is left uncorrected can be off track")
        if not verdict.corrects:
            return verdict
        if _repeats(verdict, question.proposal):
            return Verdict(verdict.reason)
        if question.point == "summary":
            limit = self.context.summary_limit
            if not verdict.content.startswith(SUMMARY_HEADING) or verdict.calls:
                raise ValueError(f"a summary is text that starts with {SUMMARY_HEADING}")
        else:
            limit = self.context.reply_limit
            _check_action(question, verdict)
            if verdict.calls[1:] and not self._parallel_calls:
                raise ValueError("this agent can make only one call in a reply")
        # Either would teach the policy a reply that it could never make.
        if _CALL_TAG.search(verdict.content) or split_at_call(verdict.content)[1]:
            raise ValueError("the text of a correction may hold no tool-call tag")
        values = [str(value) for call in verdict.calls for value in call.arguments.values()]
        if (size := sum(map(self._count, [verdict.content, *values]))) >= limit:
            raise ValueError(f"the correction takes {size} tokens, and must stay under {limit}")
        return verdict


def _check_action(question: Question, verdict: Verdict) -> None:
    compacts = _compacts(verdict.calls)
    if question.point == "continuation" and compacts:
        raise ValueError("the context has only just been compacted")
    if question.point == "trigger" and not (compacts or _compacts(question.proposal.calls)):
        raise ValueError("at a trigger, an action may be replaced by compact() alone")
    if compacts and len(verdict.calls) > 1:
        raise ValueError("compact() must stand alone")
    if not verdict.calls:
        raise ValueError("a corrected action must call a tool")
    for call in verdict.calls:
        if fault := check_call(call, question.tools):
            raise ValueError(fault)


def _compacts(calls: tuple[ToolCall, ...]) -> bool:
    return any(call.name == "compact" for call in calls)


def _repeats(verdict: Verdict, proposal: Message) -> bool:
    """Return whether a correction amounts to the proposal itself."""
    calls = tuple(ToolCall(call.name, call.arguments) for call in proposal.calls)
    same_text = verdict.content == proposal.content or bool(calls and not verdict.content)
    same_text |= calls == COMPACT  # The agent chose the moment itself, in its own words.
    return not proposal.problem and same_text and verdict.calls == calls
