"""tasks.json: the tasks that an evaluation is over, whether or not their episodes have run."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from autocompact.config import Config
from autocompact.episode import FORMAT_VERSION
from autocompact.evaluate.difficulty import labels_from
from autocompact.files import read_json, write_json
from autocompact.runner.folder import Listing
from autocompact.tasks.task import Task


class Listed(Struct, omit_defaults=True):
    instance_id: str
    difficulty: str = ""  # The data set's label.
    elsewhere: str = ""  # How it went in the run that `evaluation.difficulty_from` names.
    gold_passes: bool | None = None  # By the official verdict. None: not graded.
    empty_passes: bool | None = None  # The required tests pass before any change.


def read_roster(run: Path) -> list[Listed]:
    path = run / "tasks.json"
    return read_json(path, Listing[Listed]).tasks if path.exists() else []


def write_roster(config: Config, tasks: Sequence[Task]) -> None:
    run, other = Path(config.out), config.evaluation.difficulty_from
    known = {line.instance_id: (line.gold_passes, line.empty_passes) for line in read_roster(run)}
    labels = labels_from(Path(other)) if other else {}
    lines = [Listed(t.id, t.difficulty, labels.get(t.id, ""), *known.get(t.id, ())) for t in tasks]
    write_json(run / "tasks.json", Listing(FORMAT_VERSION, lines))


def update_roster(run: Path, changed: Sequence[Listed]) -> None:
    lines = {line.instance_id: line for line in (*read_roster(run), *changed)}
    write_json(run / "tasks.json", Listing(FORMAT_VERSION, [*lines.values()]))
