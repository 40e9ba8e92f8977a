r"""An agent: it runs a check before it accepts `submit`, and tells the model if that fails.

It shows the whole of an agent's loop. The `Conversation` manages the context, the judge, the
limits and the journal, so compaction and training work as with the built-in agent.

    autocompact run evaluate policy.model=MODEL tasks.source=TASKS \
        agent.loop=examples/own_agent.py:CheckingAgent
"""

import re
import shlex

from autocompact import Agent, Conversation, Toolbox, ToolContext

OUTPUT_BYTES = 4096
CHANGED_FILE = re.compile(rb"^\+\+\+ b/(.+\.py)\t?$", re.MULTILINE)  # In a git diff.
# This program runs in the sandbox. A check must change no file, because a resumed episode rebuilds
# its sandbox from the model's calls alone.
PARSE = """
import ast, os, sys
for path in filter(os.path.isfile, sys.stdin.read().splitlines()):
    ast.parse(open(path, "rb").read(), path)
"""


class CheckingAgent(Agent):
    """Lets the model submit only once the Python files that it changed can be parsed."""

    async def run(self, conversation: Conversation, toolbox: Toolbox) -> None:
        # `next_reply` gives None once the episode has ended, by `submit` or at a limit.
        while reply := await conversation.next_reply():
            submits = any(toolbox.tools[call.name].ends_episode for call in reply.calls)
            if not reply.calls:
                conversation.refuse("Call a tool, or call submit() if you are done.")
            elif submits and len(reply.calls) > 1:
                # The check reads the episode's patch, which is recorded after each whole step.
                conversation.refuse("Call submit() alone, in a reply of its own.")
            elif submits and (fault := await self.check(toolbox.context)):
                await conversation.answer([fault])
            else:
                results = [await toolbox.run(call) for call in reply.calls]
                read_only = all(map(toolbox.only_reads, reply.calls))
                await conversation.answer(results, done=submits, read_only=read_only)

    async def check(self, context: ToolContext) -> str | None:
        """Return what the model must mend before it submits, or None if there is nothing."""
        paths = b"\n".join(CHANGED_FILE.findall(context.episode.patch))
        command = shlex.join(["python", "-I", "-c", PARSE])
        result = await context.sandbox.run(command, context.timeout, OUTPUT_BYTES, stdin=paths)
        return f"Not submitted, as a check failed:\n{result.text}" if result.exit_code else None
