"""`autocompact grade`: the grader alone, on patches from a file."""

import asyncio
import json
import os

from autocompact.config import LimitsConfig, SandboxConfig, TasksConfig
from autocompact.errors import InfrastructureError
from autocompact.evaluate.predictions import read_predictions
from autocompact.runner.preflight import check_sandbox, prepare_environments
from autocompact.runner.runner import for_each
from autocompact.tasks.grader import Grader
from autocompact.tasks.load import load_tasks
from autocompact.tasks.task import Task


def run_grade(source: str, predictions: str) -> None:
    tasks = load_tasks(TasksConfig(source))
    patches = read_predictions(predictions, tasks)
    tasks = [task for task in tasks if task.id in patches]
    check_sandbox(SandboxConfig(), tasks)
    prepare_environments(tasks)
    grader = Grader(LimitsConfig().test_seconds)

    async def grade(task: Task) -> None:
        try:
            resolved = (await grader.grade(task, patches[task.id].encode())).resolved
            result = {"outcome": "resolved" if resolved else "unresolved"}
        except InfrastructureError as error:
            result = {"outcome": "error", "cause": str(error)}
        print(json.dumps({"instance_id": task.id, **result}), flush=True)

    asyncio.run(for_each(tasks, grade, len(os.sched_getaffinity(0))))
