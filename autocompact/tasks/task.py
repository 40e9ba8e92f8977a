"""A task, and what its sandbox is made from."""

from msgspec import Struct


class SourceRelease(Struct, frozen=True):
    """A repository that is a PyPI source release, with a pinned virtual environment."""

    sdist: str
    sha256: str
    python: str
    pip_packages: list[str]
    pythonpath: str = "."


class InlineFiles(Struct, frozen=True):
    """A repository small enough to be spelled out, run by the Python that runs autocompact."""

    files: dict[str, str]


class Task(Struct, frozen=True):
    id: str
    statement: str
    repository: SourceRelease | InlineFiles
    # The agent's sandbox never receives anything below.
    gold_patch: str
    test_patch: str
    test_command: str
    log_parser: str
    fail_to_pass: list[str]
    pass_to_pass: list[str]
