"""The base class of tools, and the check of a call against the tools' schemas."""

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autocompact.episode import Episode, ToolCall, ToolSchema
from autocompact.models.formats.calls import JSON_TYPES
from autocompact.sandbox.base import Sandbox
from autocompact.tasks.task import Task

# These stay within what Linux passes to a program.
_ARGUMENT_BYTES = {("bash", "command"): 100_000, ("edit", "path"): 4096}


@dataclass(frozen=True)
class ToolContext:
    """What a tool can use while it runs."""

    sandbox: Sandbox  # The episode's own. Run whatever the model wrote there, never on the host.
    episode: Episode  # All that has happened so far. Do not change it.
    task: Task  # It holds the tests and the gold patch too, which the model must not see.
    timeout: float  # The seconds that a command may take, from `limits.command_seconds`.


class ToolDefinition:
    """What the model is told about a tool. `Tool` and `ContextTool` add what it does."""

    name: str = ""  # The model calls it by this name.
    description: str = ""  # This tells the model when and how to use it.
    # Each argument's name, with its JSON schema. For an argument that is text, a description may
    # stand in place of the schema. An argument is optional if `run` has a default for it.
    parameters: Mapping[str, str | Mapping[str, Any]] = {}

    def schema(self) -> ToolSchema:
        """Return the definition in OpenAI's form, which chat templates take too."""
        fields = {
            key: {"type": "string", "description": shape} if isinstance(shape, str) else {**shape}
            for key, shape in self.parameters.items()
        }
        taken = inspect.signature(self.run).parameters  # type: ignore[attr-defined]
        optional = {key for key, each in taken.items() if each.default is not each.empty}
        required = [key for key in fields if key not in optional]
        shape = {"type": "object", "properties": fields, "required": required}
        function = {"name": self.name, "description": self.description, "parameters": shape}
        return {"type": "function", "function": function}


class Tool(ToolDefinition):
    """A tool that the agent runs for the model.

    Set `name`, `description` and `parameters`, and write `run`. One instance serves all episodes
    of a process at once, so keep an episode's state in its sandbox, not in attributes.
    """

    # Set this if the tool never changes the sandbox. Any other tool is run again when an episode
    # is resumed or forked, to rebuild the sandbox.
    read_only: bool = False
    ends_episode: bool = False  # After a call, the work tree is graded.

    async def run(self, context: ToolContext, /, *args: Any, **arguments: Any) -> str:
        """Run one call, whose arguments fit `parameters`, and return the text for the model.

        Report a mistake of the model's in that text. An exception makes the episode an error,
        which is not scored; an `InfrastructureError` is retried first.
        """
        raise NotImplementedError

    def only_reads(self, arguments: Mapping[str, Any]) -> bool:
        """Return whether this call leaves the sandbox as it is."""
        return self.read_only


def check_call(call: ToolCall, tools: Sequence[ToolSchema]) -> str | None:
    """Return what is wrong with the call, in words for the model, or None if it may run."""
    known = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    if call.name not in known:
        return f"There is no tool `{call.name}`. The tools are {', '.join(known)}."
    fields = known[call.name]["properties"]
    usage = f"Call it as {call.name}({', '.join(fields)})."
    for key in known[call.name]["required"]:
        if key not in call.arguments:
            return f"`{key}` is missing. {usage}"
    for key, value in call.arguments.items():
        if key not in fields:
            return f"`{key}` is not an argument. {usage}"
        if not has_type(value, fields[key]["type"]):
            return f"`{key}` must be of type {fields[key]['type']}."
        if value not in (choices := fields[key].get("enum", [value])):
            return f"`{key}` must be one of {', '.join(map(str, choices))}."
        low, high = fields[key].get("minimum", -math.inf), fields[key].get("maximum", math.inf)
        if isinstance(value, int | float) and not low <= value <= high:
            return (
                f"`{key}` must be at least {low}."
                if value < low
                else f"`{key}` must be at most {high}."
            )
        most = _ARGUMENT_BYTES.get((call.name, key))
        if most and ("\0" in value or len(value.encode()) > most):
            return f"`{key}` may hold at most {most} bytes, and no NUL character."
    return None


def has_type(value: object, kind: str) -> bool:
    """Return whether a value has that JSON type. An integer is a number, and a boolean is not."""
    return type(value) is JSON_TYPES[kind] or (type(value) is int and kind == "number")
