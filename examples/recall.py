r"""A tool: `recall` searches the steps that compaction has dropped from the model's context.

It shows how a tool reads the episode so far. It works with any strategy.

    autocompact run evaluate policy.model=MODEL tasks.source=TASKS \
        'agent.tools=[examples/recall.py:Recall]'
"""

import re
from collections.abc import Iterator

from autocompact import Episode, Tool, ToolContext

MOST_MATCHES = 20
MARGIN = 150  # So many characters of a line are shown on each side of a match.


class Recall(Tool):
    """Returns the dropped lines that contain a text, the latest step first."""

    name = "recall"
    description = (
        "Search the commands and results that compaction has removed from your history. "
        "They show the files as they were at that step."
    )
    parameters = {"text": "The text to find within a line. Case is ignored."}
    read_only = True  # It leaves the sandbox alone, so a resumed episode need not run it again.

    async def run(self, context: ToolContext, text: str) -> str:
        if not text.strip():
            return "Error: `text` is empty."
        # This runs on the host, where a regular expression of the model's could take for ever.
        pattern, found = re.compile(re.escape(text), re.IGNORECASE), []
        for step, line in dropped_lines(context.episode):
            if match := pattern.search(line):
                excerpt = line[max(0, match.start() - MARGIN) : match.end() + MARGIN]
                found.append(f"step {step}: {excerpt}")
        if len(found) > MOST_MATCHES:
            found[MOST_MATCHES:] = [f"[{len(found) - MOST_MATCHES} more: try a longer text]"]
        return "\n".join(found) or "Nothing that was removed contains this text."


def dropped_lines(episode: Episode) -> Iterator[tuple[int, str]]:
    """Yield each line that the model cannot see any more, with the number of its step."""
    visible = set(episode.context)  # Messages compare by identity.
    # `history` keeps every step as it first was: the reply, and then each call's result.
    for step, (reply, *results) in reversed([*enumerate(episode.history, 1)]):
        texts = []
        if reply not in visible:
            calls = [call for call in reply.calls if call.name != Recall.name]
            texts += [reply.content, *(str(v) for call in calls for v in call.arguments.values())]
        for call, result in zip(reply.calls, results, strict=False):
            # An earlier search would only repeat what other steps hold.
            if result not in visible and call.name != Recall.name:
                texts.append(result.content)
        yield from ((step, line) for text in texts for line in text.splitlines())
