"""Opens and resumes the runs that each release stored in tests/released/."""

import tarfile

from released_runs import commands
from support import ROOT, read_json, read_lines

from autocompact.cli import main

RELEASES = sorted(path.name.partition(".")[0] for path in (ROOT / "tests/released").iterdir())


def unpack(release, folder):
    with tarfile.open(ROOT / f"tests/released/{release}.tar.zst") as archive:
        archive.extractall(folder)
    return folder


def resume(stored, name, *more):
    assert main([*commands(stored)[name], *more]) == 0
    return stored / name


def resume_grpo(stored, name):
    kept = read_json(stored / name / "checkpoints/000002/progress.json")["metrics"]
    updates = read_lines(resume(stored, name) / "metrics.jsonl")
    assert updates[:2] == kept and [update["step"] for update in updates] == [1, 2, 3, 4, 5]
    assert sorted(group for update in updates for group in update["groups"]) == [*range(10)]
    assert all(update["gap"] < 1e-4 and update["errors"] == 0 for update in updates)
