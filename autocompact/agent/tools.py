"""The agent's tools: their schemas, their checks, and what `bash` and `edit` do."""

import re
from collections.abc import Sequence

from autocompact.agent.reading import only_reads
from autocompact.episode import ToolCall, ToolSchema
from autocompact.formats.calls import JSON_TYPES
from autocompact.quoting import shell
from autocompact.sandbox.base import Sandbox

EDITED = "Edited."
_OUTPUT_BYTES = 1 << 18
_FILE_BYTES = 1 << 24
_ARGUMENT_BYTES = {"command": 100_000, "path": 4096}  # Within what Linux passes to a program.


def _schema(name: str, description: str, **parameters: str) -> ToolSchema:
    fields = {key: {"type": "string", "description": text} for key, text in parameters.items()}
    shape = {"type": "object", "properties": fields, "required": list(fields)}
    function = {"name": name, "description": description, "parameters": shape}
    return {"type": "function", "function": function}


def tool_schemas(compact: bool) -> list[ToolSchema]:
    schemas = [
        _schema(
            "bash",
            "Run a command in a fresh shell in the repository root. There is no network.",
            command="The command.",
        ),
        _schema(
            "edit",
            "Replace text that occurs exactly once in a file, or create a file.",
            path="The file.",
            old="The exact text to replace; empty to create the file.",
            new="The text to put there.",
        ),
        _schema("compact", "Replace your history with a summary, which you will write next."),
        _schema("submit", "Hand in the work tree as it is. This ends the task."),
    ]
    return [schema for schema in schemas if compact or schema["function"]["name"] != "compact"]


def check_call(call: ToolCall, tools: Sequence[ToolSchema]) -> str | None:
    """What is wrong with the call, in words for the model."""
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
        if not isinstance(value, JSON_TYPES[fields[key]["type"]]):
            return f"`{key}` must be of type {fields[key]['type']}."
        if (most := _ARGUMENT_BYTES.get(key)) and ("\0" in value or len(value.encode()) > most):
            return f"`{key}` may hold at most {most} bytes, and no NUL character."
    return None


async def run(call: ToolCall, sandbox: Sandbox, timeout: float) -> str:
    """A checked call of `bash` or `edit`."""
    if call.name == "bash":
        return await bash(sandbox, timeout, **call.arguments)
    return await edit(sandbox, timeout, **call.arguments)


async def bash(sandbox: Sandbox, timeout: float, command: str) -> str:
    piped = not only_reads(ToolCall("bash", {"command": command}))
    result = await sandbox.run(command, timeout, _OUTPUT_BYTES, piped=piped)
    text = result.plain_text
    if result.cut:
        text = f"{text[: len(text) // 2]}\n[output cut]\n{text[len(text) // 2 :]}"
    if result.timed_out:
        return f"{text}\n[killed: the command timed out after {timeout:g} seconds]"
    if result.exit_code:
        return f"{text}\n[exit code {result.exit_code}]"
    return text or "[no output]"


async def edit(sandbox: Sandbox, timeout: float, path: str, old: str, new: str) -> str:
    before, after = old.encode(), new.encode()
    if not old:
        create = shell(t'set -C; mkdir -p -- "$(dirname -- {path})" && cat >{path}')
        result = await sandbox.run(create, timeout, _OUTPUT_BYTES, after)
        refusal = f"Error: an empty `old` creates a file: {result.text}"
        return refusal if result.exit_code else "Created."
    read = await sandbox.run(shell(t"cat <{path}"), timeout, _FILE_BYTES)
    if read.cut:
        return f"Error: {path} is too large to edit. Use bash."
    if read.exit_code:
        return f"Error: cannot read {path}: {read.output[-300:].decode(errors='replace')}"
    # A model writes \n where the file has \r\n. The file keeps its own line ends.
    wanted = re.compile(rb"\r?\n".join(map(re.escape, before.split(b"\n"))))
    if not (found := wanted.search(read.output)):
        return f"Error: `old` does not occur in {path}. Copy it exactly, whitespace included."
    if wanted.search(read.output, found.start() + (2 if found[0].startswith(b"\r\n") else 1)):
        return f"Error: `old` occurs more than once in {path}. Include more of its surroundings."
    if b"\r" not in before and 2 * read.output.count(b"\r\n") > read.output.count(b"\n"):
        after = re.sub(rb"\r?\n", b"\r\n", after)
    content = read.output[: found.start()] + after + read.output[found.end() :]
    written = await sandbox.run(shell(t"cat >{path}"), timeout, _OUTPUT_BYTES, content)
    return f"Error: {written.text}" if written.exit_code else EDITED
