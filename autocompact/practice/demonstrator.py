"""What the practice base model imitates: an agent that often errs and never compacts."""

import random
from pathlib import PurePath

from autocompact.agent.tools import EDITED
from autocompact.episode import Message, ToolCall
from autocompact.tasks.practice import UNSET, VALUES
from autocompact.tasks.task import InlineFiles, Task

GIVES_UP = 0.18  # At each step.
MISREMEMBERS = 0.2  # The value, when it edits.


def demonstrate(task: Task, rng: random.Random, fallibility: float) -> list[Message]:
    """The turns of one attempt, with the results that the real tools would give."""
    assert isinstance(task.repository, InlineFiles)
    files = task.repository.files
    steps = [(ToolCall("bash", {"command": f"cat {path}"}), text) for path, text in files.items()]
    last_document = [text for path, text in files.items() if PurePath(path).suffix == ".md"][-1]
    value = "".join(filter(str.isdigit, last_document))
    if rng.random() < MISREMEMBERS * fallibility:
        value = str(rng.choice(VALUES))
    steps.append((ToolCall("edit", {"path": [*files][-1], "old": UNSET, "new": value}), EDITED))
    turns: list[Message] = []
    for call, result in steps:
        if rng.random() < GIVES_UP * fallibility:
            break
        turns += [Message("assistant", "policy", "", (call,)), Message("tool", "tool", result)]
    return [*turns, Message("assistant", "policy", "", (ToolCall("submit"),))]
