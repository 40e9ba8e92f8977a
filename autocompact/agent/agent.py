"""The agent: the loop that runs the model's tool calls in a sandbox."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from autocompact.agent.conversation import Conversation
from autocompact.environments.workspace import Workspace
from autocompact.episode import EVERYTHING, WORTH_BYTES, Episode, Step, ToolCall, delta_between
from autocompact.tasks.task import Task
from autocompact.tools.base import Tool, ToolContext, check_call
from autocompact.tools.built_in import Bash, Edit, Submit

NO_CALL = "Your reply called no tool. Call one, or call submit() if you are done."
_NAMES_LEFT_OUT = 20


class Agent:
    """Runs the model's calls until the episode ends. Subclass it to change the tools or the loop.

    One instance serves all episodes of a process at once. After a failure, `run` is called again
    in the middle of an episode, so read what has happened from `conversation.episode`.
    """

    tools: Sequence[Tool] = (Bash(), Edit(), Submit())  # `agent.tools` adds to these.

    async def run(self, conversation: Conversation, toolbox: Toolbox) -> None:
        """Act on each reply until there is none. What the last step left is graded."""
        while reply := await conversation.next_reply():
            if not reply.calls:
                conversation.refuse(NO_CALL)
                continue
            results, done = [], False
            for call in reply.calls:
                results.append(await toolbox.run(call))
                if done := toolbox.tools[call.name].ends_episode:
                    break
            read_only = all(map(toolbox.only_reads, reply.calls))
            await conversation.answer(results, done=done, read_only=read_only)


class Toolbox:
    """An agent's tools, bound to one episode and its sandbox."""

    def __init__(
        self,
        tools: Mapping[str, Tool],
        workspace: Workspace,
        episode: Episode,
        task: Task,
        timeout: float,
    ) -> None:
        self.tools = tools  # By their names.
        self.context = ToolContext(workspace.sandbox, episode, task, timeout)  # Each tool gets it.
        self._workspace = workspace

    async def run(self, call: ToolCall) -> str:
        """Run one call and return its result, or else say why it does not fit the tool."""
        if fault := check_call(call, self.context.episode.start.tools):
            return f"Error: {fault}"
        text = await self.tools[call.name].run(self.context, **call.arguments)
        if not isinstance(text, str):
            raise TypeError(f"the tool {call.name} must return a str, not {type(text).__name__}")
        await self._workspace.check_disk(text)
        return text

    def only_reads(self, call: ToolCall) -> bool:
        """Return whether the call leaves the sandbox as it is."""
        return self.tools[call.name].only_reads(call.arguments)


async def with_changes(workspace: Workspace, episode: Episode, step: Step, read_only: bool) -> Step:
    """Return the step with the work tree's patch added, if the step has changed that patch."""
    if read_only and workspace.is_still:
        return step
    before, patch = episode.patch, await workspace.patch()
    left_out = EVERYTHING if patch is None else tuple(workspace.left_out[:_NAMES_LEFT_OUT])
    if left_out != episode.left_out:
        step = replace(step, left_out=left_out)
    if (patch := patch or b"") == before:
        return step
    if min(len(before), len(patch)) < WORTH_BYTES:
        return replace(step, patch=patch)
    return replace(step, delta=delta_between(before, patch))
