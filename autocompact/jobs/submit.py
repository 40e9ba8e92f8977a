"""Submits a recipe to Ray with the current folder, less its history, runs and secrets."""

import os
import shlex
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from autocompact.errors import UserError
from autocompact.utils.files import BUNDLED, read_text

MOST_BYTES = 100 * 2**20


def submit(recipe: str, overrides: Sequence[str], address: str | None) -> str:
    """Upload the current folder, submit the recipe as a Ray job, and return the job's id.

    None of this process's environment variables are passed to the job.
    """
    from ray.job_submission import JobSubmissionClient

    with tempfile.TemporaryDirectory() as staging:
        stage(Path.cwd(), Path(staging))
        if Path(recipe).is_file():
            recipe = os.path.relpath(recipe)
            if recipe.startswith("..") or not Path(staging, recipe).is_file():
                raise UserError(
                    f"{recipe} is outside this folder or ignored, so it is not uploaded"
                )
        entrypoint = shlex.join(["autocompact", "run", recipe, *overrides])
        try:
            client = JobSubmissionClient(address)
            return client.submit_job(entrypoint=entrypoint, runtime_env={"working_dir": staging})
        except Exception as error:  # Ray's client raises many kinds, with good messages.
            raise UserError(f"Ray did not take the job: {error}") from error


def stage(folder: Path, target: Path) -> None:
    """Copy the files that are to be uploaded to `target`, or refuse if they are too large."""
    sizes = {path: (folder / path).stat().st_size for path in _wanted(folder)}
    if sum(sizes.values()) > MOST_BYTES:
        parts = Counter[str]()
        for path, size in sizes.items():
            parts[path.parts[0]] += size
        [(largest, size)] = parts.most_common(1)
        raise UserError(
            f"the upload would take {parts.total() >> 20} MiB, more than {MOST_BYTES >> 20}. "
            f"Its largest part is {largest} ({size >> 20} MiB): list that in .rayignore"
        )
    for path in sizes:
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / path, target / path)


def _wanted(folder: Path) -> Iterator[Path]:
    """Yield the folder's files, except ignored ones, run folders and links that lead outside."""
    lists = folder / ".gitignore", folder / ".rayignore", BUNDLED / ".rayignore"
    lines = [line for path in lists if path.is_file() for line in read_text(path).splitlines()]
    ignored = GitIgnoreSpec.from_lines(lines).match_file
    for parent, folders, files in os.walk(folder):
        here = Path(parent).relative_to(folder)
        is_run = {"manifest.json", ".lock"} <= set(files)
        folders[:] = [name for name in folders if not (is_run or ignored(f"{here / name}/"))]
        for path in (here / name for name in files if not is_run):
            # A link may lead to anything outside.
            inside = (folder / path).resolve().is_relative_to(folder.resolve())
            if inside and (folder / path).is_file() and not ignored(path):
                yield path
