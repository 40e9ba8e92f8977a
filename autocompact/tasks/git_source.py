"""Reads commits from a team's own git repository."""

import re
from pathlib import Path

from filelock import FileLock

from autocompact.cache import built, run_on_host
from autocompact.errors import Unavailable
from autocompact.tasks.patches import (
    folder_of_tests,
    is_named_as_test,
    join_patch,
    split_patch,
    without,
)
from autocompact.tasks.task import Checkout


def is_remote(source: str) -> bool:
    return bool(re.match(r"[^/]+:", source))


def git(folder: Path, *arguments: str | Path) -> bytes:
    return run_on_host("git", *arguments, folder=folder, variables={"GIT_TERMINAL_PROMPT": "0"})


def _local(source: str) -> Path:
    if is_remote(source):
        return built("clones", source, lambda to: _mirror(source, to))
    if not Path(source).is_dir():
        raise Unavailable(f"`source`: there is no folder {source}")
    return Path(source)


def _mirror(source: str, folder: Path) -> None:
    git(folder.parent, "clone", "--quiet", "--mirror", "--", source, folder)


def resolve(source: str, revision: str) -> str:
    """The commit's hash. A remote source is asked again unless it has already given that one."""
    folder = _local(source)

    def look() -> str:
        wanted = f"{revision}^{{commit}}"
        return git(folder, "rev-parse", "--revs-only", "--end-of-options", wanted).decode().strip()

    if is_remote(source) and not look().startswith(revision.lower()):
        with FileLock(folder.with_suffix(".lock")):
            git(folder, "fetch", "--quiet")
    if not re.fullmatch(r"[0-9a-f]+", found := look()):
        raise ValueError(f"the source has no commit {revision}")
    return found


def fix_and_tests(source: str, base: str, fix: str) -> tuple[str, str]:
    """The changes between two commits, as a gold patch and a test patch."""
    diff = git(_local(source), "diff-tree", "--patch", "--binary", "--no-renames", base, fix)
    changes = split_patch(diff)
    tests = [each for each in changes if folder_of_tests(each.path) or is_named_as_test(each.path)]
    code = without(changes, tests)
    return join_patch(code).decode(), join_patch(tests).decode()


def check_out(checkout: Checkout, folder: Path) -> None:
    """Copies the commit with its history and their tags, and nothing that came later."""
    source = _local(checkout.source)
    tags = git(source, "tag", "--merged", checkout.commit).decode().split()
    folder.mkdir(parents=True)
    git(folder, "init", "--quiet", "--template=")
    wanted = [f"refs/tags/{tag}:refs/tags/{tag}" for tag in tags]
    git(
        folder,
        "fetch",
        "--quiet",
        "--no-tags",
        "--update-shallow",
        source,
        checkout.commit,
        *wanted,
    )
    git(folder, "-c", "core.autocrlf=false", "checkout", "--quiet", "-B", "main", checkout.commit)
