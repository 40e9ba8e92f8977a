r"""A judge: a rule, in place of a model, says when the agent should have compacted.

In a collection, the judge reviews each proposal before it is acted on. The episode goes on from
the judge's corrections, and SFT learns from the result.

    autocompact run collect policy.model=MODEL tasks.source=TASKS \
        judge.rules=examples/own_judge.py:CompactAfterEdit
"""

from collections.abc import Sequence
from itertools import takewhile

from autocompact import Message, ToolCall, Verdict


class CompactAfterEdit:
    """Has the agent compact once a long search has led to an edit."""

    fewest_steps = 5  # A shorter history is not worth a summary.

    async def review(self, point: str, context: Sequence[Message], proposal: Message) -> Verdict:
        """Keep the proposal by giving only a reason, or replace it by giving calls or content."""
        if point != "trigger":  # The other points are "summary" and "continuation".
            return Verdict("The rule is only about when to compact.")
        if any(call.name == "submit" for call in proposal.calls):
            return Verdict("The agent is about to finish.")
        since_summary = takewhile(lambda message: message.author != "compressor", context[::-1])
        if sum(message.role == "assistant" for message in since_summary) < self.fewest_steps:
            return Verdict("The history is still short.")
        if context[-1].role == "tool" and context[-1].content.startswith(("Edited.", "Created.")):
            # At a trigger, an action may be replaced by `compact()` alone.
            return Verdict("The search has led to an edit.", calls=(ToolCall("compact"),))
        return Verdict("The agent is still searching.")
