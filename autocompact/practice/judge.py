"""The quickstart's judge: fixed rules over the visible history, and nothing else."""

import re
from collections.abc import Sequence

from autocompact.agent.review import Verdict
from autocompact.config.prompts import SUMMARY_HEADING
from autocompact.episode import Message, ReviewPoint, ToolCall
from autocompact.practice.tasks import module_path

_LIMIT = re.compile(r"The limit is (\d+)\.")
_MODULE = re.compile(r"module (\w+)")


def summary(limit: str, module: str) -> str:
    """Return the summary that a practice task needs: the limit, and the module to open next."""
    return f"{SUMMARY_HEADING}\nThe limit is {limit}.\nNext, open module {module}."


class RuleJudge:
    """A judge for the practice tasks, which compacts as soon as the limit has been read."""

    async def review(
        self, point: ReviewPoint, context: Sequence[Message], proposal: Message
    ) -> Verdict:
        """Correct the proposal to `compact()`, the right summary, or opening the first module."""
        named = _MODULE.search(context[1].content)
        limits = [limit for message in context for limit in _LIMIT.findall(message.content)]
        if not named or not limits:
            return Verdict("The limit has not been found yet.")
        if point == "summary":
            return Verdict("It needs the limit and the next step.", summary(limits[-1], named[1]))
        if point == "continuation":
            call = ToolCall("bash", {"command": f"cat {module_path(named[1])}"})
            return Verdict("The summary names the module to open.", calls=(call,))
        if context[-1].role == "tool" and _LIMIT.search(context[-1].content):
            return Verdict("The documents have done their job.", calls=(ToolCall("compact"),))
        return Verdict("The agent is in the middle of a phase.")
