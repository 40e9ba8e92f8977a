"""What the practice models imitate: an agent that errs, and one that compacts at random."""

import random
from collections.abc import Iterator
from pathlib import PurePath

from autocompact.config.prompts import Prompts
from autocompact.episode import Message, ToolCall
from autocompact.practice.judge import summary
from autocompact.practice.tasks import UNSET, VALUES
from autocompact.tasks.task import InlineFiles, Task
from autocompact.tools.built_in import EDITED

GIVES_UP = 0.18  # The chance of giving up at each step.
MISREMEMBERS = 0.2  # The chance of writing a random value in its edit.
# The chance of compacting after each file. It gives about the published cold start's rate, which
# is 44% of episodes.
COMPACTS = 0.15
UNKNOWN = "0"  # A summary holds this if it is written before the value has been read.
type Steps = list[tuple[ToolCall, str]]


def demonstrate(task: Task, rng: random.Random, fallibility: float) -> list[Message]:
    """Return the turns of one attempt, with the results that the real tools would give.

    `fallibility` scales the chances of giving up and of misremembering.
    """
    value = _value(task)
    if rng.random() < MISREMEMBERS * fallibility:
        value = str(rng.choice(VALUES))
    steps: Steps = []
    for step in _steps(task, value):
        if rng.random() < GIVES_UP * fallibility:
            break
        steps.append(step)
    return _submitted(steps)


def demonstrate_timing(
    task: Task, rng: random.Random, prompts: Prompts, has_tool: bool
) -> list[list[Message]]:
    """Return the segments of an attempt that is flawless, except that it compacts at random.

    If the agent has no `compact()` tool, the harness asks for the summary.
    """
    steps = _steps(task, _value(task))
    documents = sum(".md" in call.arguments.get("command", "") for call, _ in steps)
    done = next((n for n in range(1, len(steps)) if rng.random() < COMPACTS), None)
    if done is None:
        return [_submitted(steps)]
    value = _value(task) if done >= documents else UNKNOWN
    text = summary(value, PurePath(steps[documents][0].arguments["command"]).stem)
    asking = [(ToolCall("compact"), prompts.compacting)] if has_tool else []
    first = [*_turns(steps[:done] + asking), Message("user", "harness", prompts.summary_request)]
    carried = Message("user", "harness", prompts.carried_summary.replace("{summary}", text))
    return [
        [*first, Message("assistant", "policy", text)],
        [carried, *_submitted(_steps(task, value)[documents:])],
    ]


def _files(task: Task) -> dict[str, str]:
    assert isinstance(task.repository, InlineFiles)
    return task.repository.files


def _value(task: Task) -> str:
    last = [text for path, text in _files(task).items() if PurePath(path).suffix == ".md"][-1]
    return "".join(filter(str.isdigit, last))


def _steps(task: Task, value: str) -> Steps:
    """Return the calls that read every file and then write `value`, each with its result."""
    files = _files(task)
    reads = [(ToolCall("bash", {"command": f"cat {path}"}), text) for path, text in files.items()]
    return [*reads, (ToolCall("edit", {"path": [*files][-1], "old": UNSET, "new": value}), EDITED)]


def _turns(steps: Steps) -> Iterator[Message]:
    for call, result in steps:
        yield from (Message("assistant", "policy", "", (call,)), Message("tool", "tool", result))


def _submitted(steps: Steps) -> list[Message]:
    return [*_turns(steps), Message("assistant", "policy", "", (ToolCall("submit"),))]
