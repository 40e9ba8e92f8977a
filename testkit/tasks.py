"""A tiny task that needs no image, and the real tasks of the outside data."""

from typing import Any

from autocompact.config import TasksConfig
from autocompact.tasks.load import load_tasks
from autocompact.tasks.task import InlineFiles, Task
from testkit import shared

_FILES = {"calc.py": "def add(a, b):\n    return a - b\n"}
TASK = Task(
    id="calc",
    statement="add() subtracts.",
    repository=InlineFiles(_FILES),
    gold_patch="",
    test_patch=(
        "--- /dev/null\n+++ b/check.py\n@@ -0,0 +1,2 @@\n+from calc import add\n"
        '+print("PASSED" if add(1, 2) == 3 else "FAILED", "check.py::add")\n'
    ),
    test_command="python -S check.py",
    log_parser="parse_log_pytest",
    fail_to_pass=["check.py::add"],
    pass_to_pass=[],
)


def task_row(**changes: Any) -> dict[str, Any]:
    """Return `TASK` as a row of a task file, with these columns changed."""
    local_env = {
        "files": _FILES,
        "test_cmd": TASK.test_command,
        "log_parser": TASK.log_parser,
    }
    return {
        "instance_id": TASK.id,
        "problem_statement": TASK.statement,
        "test_patch": TASK.test_patch,
        "FAIL_TO_PASS": TASK.fail_to_pass,
        "local_env": local_env,
        **changes,
    }


def local_task(name: str) -> Task:
    """Return a real task that runs without Docker."""
    [task] = load_tasks(TasksConfig(str(shared("tasks/local.jsonl")), ids=[name]))
    return task
