"""Reads and writes patches in SWE-bench's predictions format."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from autocompact.config import TasksConfig
from autocompact.errors import UserError
from autocompact.records.folder import read_episodes
from autocompact.tasks.task import Task
from autocompact.utils.files import read_rows
from autocompact.utils.results import write_result


class Prediction(msgspec.Struct):
    """One line of a predictions file: a patch for one task."""

    instance_id: str
    model_patch: str | None
    model_name_or_path: str = ""


def write_predictions(run: Path, arms: Sequence[str]) -> None:
    """Write the run's patches to preds/, and the first arm's first repeat to preds.jsonl too.

    The harness takes one patch for each task, so each arm and repeat has a file of its own.
    """
    (run / "preds").mkdir(exist_ok=True)
    for arm in arms:
        repeats = defaultdict(list)
        for episode in read_episodes(run, arm, skim=True):
            if episode.reason:
                patch = episode.patch.decode(errors="replace")
                repeats[episode.start.member].append(Prediction(episode.start.task, patch, arm))
        for repeat, predictions in repeats.items():
            lines = msgspec.json.Encoder().encode_lines(predictions)
            write_result(run / "preds" / f"{arm}.{repeat}.jsonl", lines)
            if (arm, repeat) == (arms[0], 0):
                write_result(run / "preds.jsonl", lines)


def read_predictions(source: str, tasks: Sequence[Task], config: TasksConfig) -> dict[str, str]:
    """Return the patches by task id. `source` is a predictions file, `gold` or `empty`.

    A prediction for an unknown task is an error, unless `config` filters the tasks.
    """
    if source in ("gold", "empty"):
        return {task.id: task.gold_patch if source == "gold" else "" for task in tasks}
    known, patches = {task.id for task in tasks}, {}
    for place, row in _rows(Path(source)):
        try:
            fields = msgspec.convert(row, dict[str, object]).items()
            prediction = msgspec.convert({key.lower(): item for key, item in fields}, Prediction)
        except msgspec.ValidationError as error:
            raise UserError(f"{place}: {error}") from error
        if prediction.instance_id not in known and config != TasksConfig(config.source):
            continue
        if prediction.instance_id not in known or prediction.instance_id in patches:
            fault = "occurs twice" if prediction.instance_id in known else "is not among the tasks"
            raise UserError(f"{place}: {prediction.instance_id} {fault}")
        patches[prediction.instance_id] = prediction.model_patch or ""
    if not patches:
        raise UserError(f"{source} holds no predictions for these tasks")
    return patches


def _rows(path: Path) -> Iterator[tuple[str, object]]:
    """Yield each prediction in a file, after its place.

    Like the harness, this also accepts one JSON object with a prediction under each task's id.
    """
    for place, row in read_rows(path):
        if isinstance(row, dict) and all(isinstance(value, dict) for value in row.values()):
            yield from ((f"{place}, {name}", value) for name, value in row.items())
        else:
            yield place, row
