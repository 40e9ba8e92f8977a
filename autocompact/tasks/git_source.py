"""Reads a task's commits, patches and files from the user's own git repository."""

import posixpath
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from autocompact.errors import Unavailable
from autocompact.tasks.patches import (
    Change,
    folder_of_tests,
    is_named_as_test,
    join_patch,
    split_patch,
    without,
)
from autocompact.tasks.task import Checkout
from autocompact.utils.cache import built, run_on_host


def is_remote(source: str) -> bool:
    """Return whether a source is a URL or an SSH address, and not a plain path."""
    return bool(re.match(r"[^/]+:", source))


def is_on_this_machine(source: str) -> bool:
    """Return whether a source is a plain path or a `file:` URL."""
    return not is_remote(source) or source.lower().startswith("file:")


def git(folder: Path, *arguments: str | Path) -> bytes:
    """Run git in a folder on this machine, with no password prompt, and return its output."""
    return run_on_host("git", *arguments, folder=folder, variables={"GIT_TERMINAL_PROMPT": "0"})


def _local(source: str) -> Path:
    """Return a folder that holds the source: the source itself, or a cached mirror of it."""
    if is_remote(source):
        return built("clones", source, lambda to: _mirror(source, to))
    if not Path(source).is_dir():
        raise Unavailable(f"`source`: there is no folder {source}")
    return Path(source)


def _mirror(source: str, folder: Path) -> None:
    git(folder.parent, "clone", "--quiet", "--mirror", "--", source, folder)


def resolve(source: str, revision: str) -> str:
    """Return the hash of the commit that a revision names.

    A remote source is fetched again, unless the revision is a hash that its mirror already has.
    """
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


def check_ancestor(source: str, base: str, fix: str) -> None:
    """Raise `ValueError` unless `base` is an earlier commit in the history of `fix`."""
    if base == fix or git(_local(source), "rev-list", "-1", base, f"^{fix}"):
        raise ValueError("`base_commit` must be an ancestor of `fix_commit`")


def fix_and_tests(source: str, base: str, fix: str) -> tuple[str, str]:
    """Return the changes between two commits, split into a gold patch and a test patch."""
    folder = _local(source)
    changes = [_as_text(folder, base, fix, each) for each in _changes(folder, base, fix)]
    tests = [each for each in changes if folder_of_tests(each.path) or is_named_as_test(each.path)]
    code = without(changes, tests)
    return join_patch(code).decode(), join_patch(tests).decode()


def _changes(folder: Path, base: str, fix: str) -> list[Change]:
    options = ["--patch", "--binary", "--no-renames"]
    return split_patch(git(folder, "-c", "core.quotePath=true", "diff-tree", *options, base, fix))


def _as_text(folder: Path, base: str, fix: str, change: Change) -> Change:
    """Return the change as valid UTF-8, in git's binary form if need be.

    A task stores its patches as text.
    """
    with suppress(UnicodeDecodeError):
        change.text.decode()
        return change
    with tempfile.TemporaryDirectory() as name:  # The user's own repository stays as it is.
        git(folder, "clone", "--quiet", "--bare", "--shared", "--template=", ".", name)
        Path(name, "info").mkdir(exist_ok=True)
        Path(name, "info/attributes").write_text("* -diff\n")
        return next(each for each in _changes(Path(name), base, fix) if each.path == change.path)


def check_out(checkout: Checkout, folder: Path) -> None:
    """Copy the commit into a folder, with its history, tags and submodules, but no later commit."""
    source, commit = _local(checkout.source), checkout.commit
    tags = git(source, "tag", "--merged", commit).decode().split()
    folder.mkdir(parents=True, exist_ok=True)
    git(folder, "init", "--quiet", "--template=")
    wanted = [commit, *(f"refs/tags/{tag}:refs/tags/{tag}" for tag in tags)]
    git(folder, "fetch", "--quiet", "--no-tags", "--update-shallow", source, *wanted)
    git(folder, "-c", "core.autocrlf=false", "checkout", "--quiet", "-B", "main", commit)
    for path, submodule in _submodules(checkout.source, folder).items():
        check_out(submodule, folder / path)


def _submodules(source: str, folder: Path) -> dict[str, Checkout]:
    """Return the checkout for each submodule, by its path."""
    links = re.findall(rb"160000 (\w+) 0\t([^\0]*)\0", git(folder, "ls-files", "--stage", "-z"))
    commits = {path.decode(): commit.decode() for commit, path in links}
    if not commits or not (folder / ".gitmodules").is_file():
        return {}
    listed = git(folder, "config", "-z", "--list", "--blob", "HEAD:.gitmodules").decode()
    settings = dict(entry.partition("\n")[::2] for entry in listed.split("\0"))
    return {
        path: Checkout(_source_of(source, path, url, commits[path]), commits[path])
        for key, path in settings.items()
        if key.endswith(".path") and path in commits
        if (url := settings.get(f"{key.removesuffix('path')}url"))
    }


def _source_of(parent: str, path: str, url: str, commit: str) -> str:
    """Return the source that has a submodule's commit. The parent's own copy is preferred."""
    if not is_remote(parent) and Path(parent, path, ".git").exists():
        with suppress(ValueError):
            resolve(own := str(Path(parent, path)), commit)
            return own
    if url.startswith(("./", "../")):
        place = re.sub(r"^(\w+://[^/]*|[^/]+:)", "", parent)
        url = parent.removesuffix(place) + posixpath.normpath(f"{place}/{url}")
    if is_on_this_machine(url) and not is_on_this_machine(parent):
        raise Unavailable(f"the submodule {path} names a folder of this machine")
    try:
        resolve(url, commit)
    except ValueError as error:
        raise Unavailable(f"the submodule {path}: {error}") from error
    return url
