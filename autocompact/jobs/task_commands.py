"""The commands that work on a task set alone. Each prints one JSON line per task."""

import json
import logging
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec

from autocompact.analysis.predictions import read_predictions
from autocompact.config import Config
from autocompact.environments.sandboxes import Sandboxes
from autocompact.errors import InfrastructureError, UserError
from autocompact.grading.grader import Grading
from autocompact.rollout.prepare import available, prepare_all
from autocompact.rollout.validate import Validity, validate_all
from autocompact.tasks.load import load_tasks
from autocompact.tasks.task import Task, image_of
from autocompact.utils.concurrency import for_each, retried
from autocompact.utils.files import harmless, write_atomically
from autocompact.utils.results import set_aside
from autocompact.utils.stopping import run_loop

log = logging.getLogger(__name__)


def list_tasks(config: Config) -> None:
    """Print each task's image, test command and log parser."""
    for task in load_tasks(config.tasks):
        image = image_of(task.repository)
        line = {"instance_id": task.id, "image": image and image.name}
        _print(line | {"test_command": task.test_command, "log_parser": task.log_parser})


def run_prepare(config: Config) -> None:
    """Pull or build each task's environment, and raise UserError if any fails."""
    tasks, failed = load_tasks(config.tasks), []
    for prepared in prepare_all(_sandboxes(config, tasks), tasks, config.images.parallel):
        _print(prepared)
        failed += [prepared.error] if prepared.error else []
    if failed:
        raise UserError(f"{len(failed)} of {len(tasks)} environments failed, first: {failed[0]}")


def run_validate(config: Config, output: Path | None, shows_log: bool = False) -> None:
    """Validate each task, and write those that are kept to `output` as a task set."""
    if output and (output.suffix.lower() not in (".yaml", ".yml") or not output.parent.is_dir()):
        raise UserError(f"--output must be a .yaml file in a folder that exists, not {output}")
    source = Path(config.tasks.source).expanduser()
    if output and output.exists() and source.exists() and output.samefile(source):
        raise UserError(f"--output would overwrite the task set {source}")
    tasks, kept = load_tasks(config.tasks), []

    def report(validity: Validity) -> None:
        _print(validity)
        kept.extend([validity.instance_id] if validity.kept else [])

    validate_all(
        config, _sandboxes(config, tasks), tasks, report, _print_log if shows_log else None
    )
    if not kept:
        raise UserError(f"validation kept none of the {len(tasks)} tasks: --log shows their tests")
    log.info("kept %d of %d tasks", len(kept), len(tasks))
    if output:
        name = str(source.absolute()) if source.is_file() else config.tasks.source
        split = {"split": config.tasks.split} if config.tasks.split else {}
        content = msgspec.yaml.encode({"source": name, **split, "ids": sorted(kept)})
        if output.exists() and output.read_bytes() != content:
            log.warning("the earlier %s is kept as %s", output, set_aside(output, "earlier"))
        write_atomically(output, content)


def run_grade(config: Config, predictions: str, shows_log: bool = False) -> None:
    """Grade each predicted patch by its task's tests, and print the outcome."""
    patches = read_predictions(predictions, tasks := load_tasks(config.tasks), config.tasks)
    tasks = [task for task in tasks if task.id in patches]
    sandboxes = _sandboxes(config, tasks)
    ready = available(sandboxes, tasks, config.images.parallel, _print_error)
    grader = Grading(config, sandboxes, show_log=_print_log if shows_log else None)

    async def grade(task: Task) -> None:
        try:
            work = partial(grader.grade, task, patches[task.id].encode())
            found = await retried(work, config.retries)
            result: dict[str, object] = {
                "outcome": "resolved" if found.resolved else "unresolved",
                "official": "resolved" if found.official else "unresolved",
                "failed": found.failed,
                "ignored": found.ignored,
                **found.scores,
            }
            if not found.resolved:
                result |= {"cause": found.reason, "never_ran": dict(found.never_ran)}
        except InfrastructureError as error:
            _print_error(task.id, str(error))
        else:
            _print({"instance_id": task.id, **result})

    run_loop(for_each(ready, grade, config.concurrency))


def _sandboxes(config: Config, tasks: Sequence[Task]) -> Sandboxes:
    sandboxes = Sandboxes(config)
    sandboxes.check(tasks)
    return sandboxes


def _print_error(name: str, cause: str) -> None:
    _print({"instance_id": name, "outcome": "error", "cause": cause})


def _print_log(heading: str, text: str) -> None:
    print(harmless(f"== {heading}\n{text}"), file=sys.stderr, flush=True)


def _print(line: object) -> None:
    print(json.dumps(msgspec.to_builtins(line)), flush=True)
