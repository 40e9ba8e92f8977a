"""The built-in agent's tools: `bash`, `edit` and `submit`."""

import re
from collections.abc import Mapping
from typing import Any

from autocompact.sandbox.base import Sandbox, shell
from autocompact.tools.base import Tool, ToolContext
from autocompact.tools.reading import only_reads

EDITED = "Edited."
_OUTPUT_BYTES = 1 << 18
_FILE_BYTES = 1 << 24


class Bash(Tool):
    """Runs a shell command in the sandbox."""

    name = "bash"
    description = "Run a command in a fresh shell in the repository root. There is no network."
    parameters = {"command": "The command."}

    async def run(self, context: ToolContext, command: str) -> str:
        """Run the command, and return its output."""
        return await bash(context.sandbox, context.timeout, command)

    def only_reads(self, arguments: Mapping[str, Any]) -> bool:
        """Return whether the command is one that is known only to read."""
        return only_reads(arguments["command"])


class Edit(Tool):
    """Replaces text in a file, or creates a file."""

    name = "edit"
    description = "Replace text that occurs exactly once in a file, or create a file."
    parameters = {
        "path": "The file.",
        "old": "The exact text to replace; empty to create the file.",
        "new": "The text to put there.",
    }

    async def run(self, context: ToolContext, path: str, old: str, new: str) -> str:
        """Make the edit, and return a confirmation or what was wrong."""
        return await edit(context.sandbox, context.timeout, path, old, new)


class Submit(Tool):
    """Ends the episode."""

    name = "submit"
    description = "Hand in the work tree as it is. This ends the task."
    ends_episode = True

    async def run(self, context: ToolContext) -> str:
        """Confirm the submission."""
        return "Submitted."


async def bash(sandbox: Sandbox, timeout: float, command: str) -> str:
    """Run a command, and return its output with a note of any failure, as the model sees it."""
    result = await sandbox.run(command, timeout, _OUTPUT_BYTES, piped=not only_reads(command))
    text = result.plain_text
    if result.cut:
        text = f"{text[: len(text) // 2]}\n[output cut]\n{text[len(text) // 2 :]}"
    if result.timed_out:
        return f"{text}\n[killed: the command timed out after {timeout:g} seconds]"
    if result.exit_code:
        return f"{text}\n[exit code {result.exit_code}]"
    return text or "[no output]"


async def edit(sandbox: Sandbox, timeout: float, path: str, old: str, new: str) -> str:
    """Replace `old` by `new` in a file, and return what the model is told."""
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
