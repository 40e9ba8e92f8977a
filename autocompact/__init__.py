"""Teach coding agents to manage their own context.

`run` runs a recipe, `roll_out` runs one task, `open_run` opens a stored run, and `samples` turns
episodes into training samples. The other names are the records that these give, and the parts that
you can replace. Each is imported when it is first used, so that the command line starts quickly.

To follow how a model is trained, read `trainer/grpo.py`, and then `grading/` and `rl/`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autocompact.agent.agent import Agent as Agent, Toolbox as Toolbox
    from autocompact.agent.conversation import Conversation as Conversation
    from autocompact.agent.review import Verdict as Verdict
    from autocompact.annotation.judge import Judge as Judge
    from autocompact.api import (
        Run as Run,
        open_run as open_run,
        roll_out as roll_out,
        roll_out_async as roll_out_async,
        run as run,
        run_async as run_async,
        samples as samples,
    )
    from autocompact.compaction.base import (
        ContextTool as ContextTool,
        State as State,
        Strategy as Strategy,
        Summarize as Summarize,
    )
    from autocompact.environments.backends import SandboxBackend as SandboxBackend
    from autocompact.episode import (
        Episode as Episode,
        Grade as Grade,
        Message as Message,
        ToolCall as ToolCall,
    )
    from autocompact.errors import (
        InfrastructureError as InfrastructureError,
        SandboxLost as SandboxLost,
        UserError as UserError,
    )
    from autocompact.grading.base import Grader as Grader, Submission as Submission
    from autocompact.rl.batch import Sample as Sample
    from autocompact.rl.loss import Loss as Loss, Tokens as Tokens
    from autocompact.rl.rewards import Reward as Reward
    from autocompact.sandbox.base import (
        Environment as Environment,
        Result as Result,
        Sandbox as Sandbox,
    )
    from autocompact.tasks.sources import TaskSource as TaskSource
    from autocompact.tasks.task import (
        Checkout as Checkout,
        Image as Image,
        InlineFiles as InlineFiles,
        Task as Task,
    )
    from autocompact.tools.base import Tool as Tool, ToolContext as ToolContext
    from autocompact.tools.built_in import Bash as Bash, Edit as Edit, Submit as Submit

_MODULES = {
    "api": "Run open_run roll_out roll_out_async run run_async samples",
    "episode": "Episode Grade Message ToolCall",
    "rl.batch": "Sample",
    "rl.loss": "Loss Tokens",
    "rl.rewards": "Reward",
    "tools.base": "Tool ToolContext",
    "tools.built_in": "Bash Edit Submit",
    "agent.agent": "Agent Toolbox",
    "agent.conversation": "Conversation",
    "agent.review": "Verdict",
    "annotation.judge": "Judge",
    "compaction.base": "ContextTool State Strategy Summarize",
    "tasks.task": "Checkout Image InlineFiles Task",
    "tasks.sources": "TaskSource",
    "environments.backends": "SandboxBackend",
    "sandbox.base": "Environment Result Sandbox",
    "grading.base": "Grader Submission",
    "errors": "InfrastructureError SandboxLost UserError",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'autocompact' has no attribute {name!r}")
    return getattr(import_module(f"autocompact.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
