r"""A strategy: the agent names a span of its own steps, and gives the text that replaces it.

This is the idea of SWE-MeM (arXiv 2606.28434): the agent chooses what to compress and how much,
as well as when. The tool's wording is ours. Each rewrite starts a new training sample, and the
call is trained in the sample that it ends, so our GRPO needs no change.

    autocompact run evaluate policy.model=MODEL tasks.source=TASKS \
        context.strategy=examples/span_compaction.py:SpanCompaction context.show_usage=true

Add `job=grpo` to train with it.
"""

import re

from autocompact import ContextTool, Message, State, Strategy

# A note's heading is the only record of its span, as a strategy's attributes are lost on a resume.
HEADING = re.compile(r"\[steps (\d+)-(\d+)\]\n")


class Compress(ContextTool):
    """Replaces a span of steps, and any earlier notes within it, by one note."""

    name = "compress"
    description = (
        "Replace a span of your earlier steps by a note, to free room in your context. Each step "
        "ends with its number. Keep in the note all that you still need from those steps."
    )
    parameters = {
        "first": {"type": "integer", "description": "The first step to replace."},
        "last": {"type": "integer", "description": "The last step to replace."},
        "note": "The text that takes their place.",
    }

    async def run(self, state: State, first: int, last: int, note: str) -> str | list[Message]:
        # A text answers the call and changes nothing. A list of messages is the new context.
        if not 1 <= first <= last <= len(state.history):
            return f"Error: this needs 1 <= first <= last <= {len(state.history)}."
        replaced = []
        for message, (start, end) in spans(state).items():
            if first <= start and end <= last:
                replaced.append(message)
            elif start <= last and first <= end:
                return f"Error: steps {start}-{end} are one note. Include all of them, or none."
        if not replaced:
            return f"Error: none of steps {first}-{last} is in your context."
        # If a reply makes several calls, `state.context` is what the calls before this one left.
        context = [message for message in state.context if message not in replaced]
        replacement = Message("user", "compressor", f"[steps {first}-{last}]\n{note}")
        context.insert(state.context.index(replaced[0]), replacement)
        return context


def spans(state: State) -> dict[Message, tuple[int, int]]:
    """Return the first and last step that each message of the context stands for.

    The system prompt, the task and a forced summary belong to no step, so they are never replaced.
    """
    steps = {message: step for step, turn in enumerate(state.history, 1) for message in turn}
    found = {}
    for message in state.context:
        if message in steps:
            found[message] = steps[message], steps[message]
        elif message.author == "compressor" and (heading := HEADING.match(message.content)):
            found[message] = int(heading[1]), int(heading[2])
    return found


class SpanCompaction(Strategy):
    """Numbers the steps, and offers `compress` in place of `compact()`."""

    tools = (Compress(),)

    def footer(self, step: int) -> str:
        return f"\n[step {step}]"
