"""The scaffold: the prompts, strategy, agent and tools that a recipe puts around the model."""

import inspect
import re
from collections.abc import Mapping, Sequence
from functools import partial

from autocompact.agent.agent import Agent, Toolbox, with_changes
from autocompact.agent.conversation import Conversation
from autocompact.agent.review import Reviewer
from autocompact.agent.window import Window
from autocompact.compaction import find_strategy
from autocompact.compaction.base import Compact
from autocompact.config import RolloutConfig
from autocompact.config.prompts import load_prompts
from autocompact.environments.workspace import Workspace
from autocompact.episode import ToolSchema
from autocompact.errors import UserError
from autocompact.models.base import Policy
from autocompact.models.formats.calls import JSON_TYPES
from autocompact.models.helper import Helper
from autocompact.models.load import load_counter
from autocompact.records.journal import Journal
from autocompact.tasks.task import Task
from autocompact.tools.base import Tool, ToolDefinition, has_type
from autocompact.utils import plugins

_FORM = 'write parameters = {"path": "A description.", "count": {"type": "integer"}}'


class Scaffold:
    """Loads and checks the parts that a recipe names, and puts them together for each episode."""

    def __init__(self, config: RolloutConfig, is_trained: bool = False) -> None:
        self._config, self._is_trained, self._prompts = config, is_trained, load_prompts(config)
        self._new_strategy = partial(find_strategy(config.context.strategy), config.context)
        loop = config.agent.loop
        self._agent: Agent = plugins.instance(loop, "agent.loop", "run") if loop else Agent()
        if not isinstance(self._agent, Agent):
            raise UserError(f"agent.loop: {loop} is no subclass of autocompact's Agent")
        added = [plugins.instance(name, "agent.tools", "run") for name in config.agent.tools]
        tools = [*self._agent.tools, *added]
        if strangers := [type(tool).__name__ for tool in tools if not isinstance(tool, Tool)]:
            raise UserError(f"the agent's tools must be Tool objects, and one is a {strangers[0]}")
        self.tools: dict[str, Tool] = {tool.name: tool for tool in tools}
        self.schemas = _schemas(tools, self._new_strategy().all_tools)

    async def play(
        self,
        journal: Journal,
        task: Task,
        workspace: Workspace,
        policy: Policy,
        compressor: Helper,
        reviewer: Reviewer | None = None,
    ) -> None:
        """Run the agent from where the journal stands to the episode's end."""
        conversation = Conversation(
            self._config,
            journal,
            task.statement,
            self._prompts,
            self._new_strategy(),
            policy,
            compressor,
            reviewer,
            partial(with_changes, workspace, journal.episode),
            self._is_trained,
        )
        seconds = self._config.limits.command_seconds
        toolbox = Toolbox(self.tools, workspace, journal.episode, task, seconds)
        await self._agent.run(conversation, toolbox)
        if journal.episode.reason is None:
            raise UserError("agent.loop returned in mid-episode: end it with answer(done=True)")

    def check_room(self, tasks: Sequence[Task]) -> None:
        """Refuse a window in which some task cannot even begin."""
        strategy, counter = self._new_strategy(), load_counter(self._config.policy, self.schemas)
        for task in tasks:
            opening = self._prompts.opening(task.statement, strategy.offers_tool)
            Window(strategy, self._prompts, counter, opening).check_opening(task.id)


def tool_schemas(compact: bool) -> list[ToolSchema]:
    """Return the schemas of the built-in agent's tools, with or without `compact()`."""
    return _schemas(Agent.tools, [Compact()] * compact)


def _schemas(tools: Sequence[Tool], context_tools: Sequence[ToolDefinition]) -> list[ToolSchema]:
    """Return what the model is offered. Tools that end the episode come last."""
    endings = [tool for tool in tools if tool.ends_episode]
    ordered = [*(tool for tool in tools if not tool.ends_episode), *context_tools, *endings]
    names = [tool.name for tool in ordered]
    for tool in ordered:
        _check_definition(tool)
        if names.count(tool.name) > 1 or (tool.name == "compact" and isinstance(tool, Tool)):
            raise UserError(f"the tool name `{tool.name}` is taken: give yours another")
    return [tool.schema() for tool in ordered]


def _check_definition(tool: ToolDefinition) -> None:
    """Refuse a tool that would otherwise fail each episode in which the model calls it."""
    title, run = type(tool).__name__, getattr(tool, "run", None)
    if not re.fullmatch(r"[\w-]{1,64}", tool.name, re.ASCII):
        raise UserError(f"the tool {title} needs a `name` of letters, digits, _ and -")
    if not inspect.iscoroutinefunction(run) or run.__qualname__ in ("Tool.run", "ContextTool.run"):
        raise UserError(f"the tool {title} needs an `async def run`")
    signature = inspect.signature(run)
    for key, shape in tool.parameters.items():
        kind = "string" if isinstance(shape, str) else None
        if isinstance(shape, Mapping):
            kind = shape.get("type")
        # The text "object" shows that a whole schema was pasted, in place of its properties.
        if kind not in [*JSON_TYPES] or shape == "object":
            raise UserError(f"`{key}` of {title} needs a `type` ({', '.join(JSON_TYPES)}): {_FORM}")
        taken = signature.parameters.get(key)
        default = None if not taken or taken.default is taken.empty else taken.default
        if isinstance(default, int | float) and not has_type(default, str(kind)):
            raise UserError(
                f"`{key}` of {title} has the default {default}, which is no {kind}: {_FORM}"
            )
    try:
        signature.bind(None, **tool.parameters)
    except TypeError as error:
        raise UserError(f"{title}.run must take a context and its `parameters`: {error}") from None
