"""A fork's sandbox. The patch holds only the repository, so the parent's commands run again."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from autocompact.agent import tools
from autocompact.agent.reading import only_reads
from autocompact.environments.sandboxes import Sandboxes
from autocompact.environments.workspace import Workspace
from autocompact.episode import Episode, Step, ToolCall
from autocompact.hashing import digest
from autocompact.tasks.task import Task

log = logging.getLogger(__name__)


@asynccontextmanager
async def open_workspace(
    sandboxes: Sandboxes, task: Task, episode: Episode, timeout: float
) -> AsyncIterator[Workspace]:
    """The repository's files are those of the episode's patch, whatever the commands did now."""
    calls = _writing_calls(episode)

    async def rerun(workspace: Workspace) -> None:
        for call in calls:
            await tools.run(call, workspace.sandbox, timeout)

    if calls:
        async with sandboxes.open_built(task, digest(task.id, calls), rerun) as workspace:
            if await workspace.reset(episode.patch):
                yield workspace
                return
        log.warning("%s starts from its patch alone, as its commands spoil it", episode.start.id)
    async with sandboxes.open(task, episode.patch) as workspace:
        yield workspace


def _writing_calls(episode: Episode) -> list[ToolCall]:
    return [
        call
        for exchange in episode.exchanges[: episode.fork.calls if episode.fork else 0]
        if isinstance(exchange.result, Step) and not exchange.result.invalid
        for call in exchange.reply.calls
        if not only_reads(call)
    ]
