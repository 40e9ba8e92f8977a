"""One of each part that a user can replace. Each leaves a mark that own_runs.py finds."""

import time
from contextlib import asynccontextmanager
from dataclasses import replace

from autocompact import (
    Agent,
    ContextTool,
    Grade,
    InlineFiles,
    SandboxBackend,
    Strategy,
    Task,
    Tool,
    Verdict,
)
from autocompact.config import ImagesConfig
from autocompact.environments.backends import load_backend


class Stamp(Tool):
    name, description = "stamp", "Write the word to the file `stamp`."
    parameters = {"word": "The word.", "times": {"type": "integer"}}

    async def run(self, context, word, times=1):
        command = 'cat >stamp; echo "stamped on $HOSTED"'
        return (await context.sandbox.run(command, 9, 99, word.encode() * times)).text


class Forget(ContextTool):
    name, description = "forget", "Forget so many of the oldest turns."
    parameters = {"turns": {"type": "integer"}}

    async def run(self, state, turns):
        if not 0 < turns <= len(state.turns):
            return f"There are {len(state.turns)} turns."
        return [*state.opening, *(message for turn in state.turns[turns:] for message in turn)]


class Forgetting(Strategy):
    offers_tool, tools = True, (Forget(),)

    def footer(self, step):
        return f"[step {step}]"


class Talker(Agent):
    """It ends the episode when the model answers in words."""

    async def run(self, conversation, toolbox):
        while reply := await conversation.next_reply():
            results = [await toolbox.run(call) for call in reply.calls]
            await conversation.answer(results, done=not reply.calls)


class Hosted(SandboxBackend):
    def prepare(self, repository):
        return load_backend("bubblewrap", ImagesConfig()).prepare(repository)

    @asynccontextmanager
    async def open(self, environment, limits):
        marked = replace(environment, variables=environment.variables | {"HOSTED": "our host"})
        async with load_backend("bubblewrap", ImagesConfig()).open(marked, limits) as sandbox:
            yield sandbox


class StampGrader:
    async def grade(self, submission):
        async with submission.open() as sandbox:
            found = (await sandbox.run("cat stamp", 9, 99)).text
        return Grade(found == submission.task.id, score=len(found) / 10)


class Approves:
    async def review(self, point, context, proposal):
        return Verdict("It will do.")


def tasks():
    gold = "--- /dev/null\n+++ b/stamp\n@@ -0,0 +1 @@\n+{}\n\\ No newline at end of file\n"
    for name in ("okok", "other"):
        yield Task(name, f"Stamp {name}.", InlineFiles({"a": "b"}), gold.format(name))


def by_length(episode, reward):
    return reward - episode.output_tokens / 100


def doubled(tokens):
    return -2 * tokens.advantages * tokens.log_ratio.exp()


def unhurried(tokens):
    """Makes an update last until the groups that were admitted before it are in mid-reply."""
    time.sleep(6)
    return doubled(tokens)


PARTS = {
    "agent.tools": "Stamp",
    "agent.loop": "Talker",
    "context.strategy": "Forgetting",
    "sandbox.backend": "Hosted",
    "grader": "StampGrader",
    "tasks.source": "tasks",
}
