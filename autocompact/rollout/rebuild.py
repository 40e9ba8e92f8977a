"""An episode's sandbox. To resume or fork an episode, its commands run again in a fresh one."""

from collections.abc import Mapping
from contextlib import AsyncExitStack

from autocompact.environments.sandboxes import Sandboxes
from autocompact.environments.workspace import Workspace
from autocompact.episode import Episode, Step, ToolCall
from autocompact.tasks.task import Task
from autocompact.tools.base import Tool, ToolContext
from autocompact.utils.hashing import digest


class EpisodeSandbox:
    """Holds one episode's sandbox, and rebuilds it when needed.

    It stays open while a call to a model or a judge is retried, so that the agent loses nothing.
    """

    def __init__(
        self, sandboxes: Sandboxes, task: Task, tools: Mapping[str, Tool], command_seconds: float
    ) -> None:
        self._sandboxes, self._task, self._timeout = sandboxes, task, command_seconds
        self._tools, self._closing = tools, AsyncExitStack()
        self._workspace: Workspace | None = None

    async def open(self, episode: Episode) -> Workspace | None:
        """Return the sandbox as the episode left it, or None if that state cannot be had."""
        if not self._workspace:
            await self.aclose()
            self._workspace = await self._rebuild(episode)
        return self._workspace

    async def aclose(self) -> None:
        """Close the sandbox. The next `open` rebuilds it."""
        self._workspace = None
        await self._closing.aclose()

    async def _rebuild(self, episode: Episode) -> Workspace | None:
        """Rerun the episode's commands in a fresh sandbox, and check that they give its patch."""
        calls, enter = _writing_calls(episode, self._tools), self._closing.enter_async_context

        async def rerun(workspace: Workspace) -> None:
            context = ToolContext(workspace.sandbox, episode, self._task, self._timeout)
            for call in calls:
                await self._tools[call.name].run(context, **call.arguments)

        if calls and episode.is_at_fork:  # Other forks may share this state.
            key = digest(self._task.id, calls)
            workspace = await enter(self._sandboxes.open_built(self._task, key, rerun))
        else:
            await rerun(workspace := await enter(self._sandboxes.open(self._task)))
        recorded = None if episode.is_unreadable else episode.patch
        if (not calls and recorded == b"") or await workspace.patch() == recorded:
            return workspace
        # The commands depended on chance or on time. After a kill it is safest to start again.
        may_mend = episode.is_at_fork or episode.failure
        return workspace if may_mend and await workspace.reset(episode.patch) else None


def _writing_calls(episode: Episode, tools: Mapping[str, Tool]) -> list[ToolCall]:
    """Return the calls that were run, and may have changed the sandbox."""
    return [
        call
        for exchange in episode.exchanges
        if isinstance(exchange.result, Step) and not exchange.result.invalid
        for call in exchange.reply.calls
        if call.name in tools and not tools[call.name].only_reads(call.arguments)
    ]
