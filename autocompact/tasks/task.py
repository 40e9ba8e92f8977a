"""A task, and what its sandbox is made from."""

from typing import Annotated

from msgspec import Meta, Struct

CORPUS = "/corpus"
ID_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.+-]{0,149}\Z"  # An id becomes part of file names.
# It becomes part of a program's name.
type PythonVersion = Annotated[str, Meta(pattern=r"^(\d+(\.\d+)*t?)?\Z")]


class Image(Struct, frozen=True):
    """A Docker image with the repository at /testbed."""

    name: str
    exports: list[str] = []  # Shell lines that complete the activation of its environment.


class SourceRelease(Struct, frozen=True):
    """A repository that is a PyPI source release, with a pinned virtual environment."""

    sdist: str
    sha256: str
    python: PythonVersion
    pip_packages: list[str]
    pythonpath: str = "."


class Checkout(Struct, frozen=True):
    """A commit of a git repository, set up in a base image or else in a virtual environment."""

    source: str
    commit: str
    setup: str = ""
    image: str | None = None
    python: str = "3"


class InlineFiles(Struct, frozen=True):
    """A repository small enough to be spelled out, run by the Python that runs autocompact."""

    files: dict[str, str]
    corpus: str | None = None  # A folder of this machine, which CORPUS links to.
    libraries: str | None = None  # A folder of Python packages, for the grader alone.


class Answers(Struct, frozen=True):
    """What a task of questions has in place of tests."""

    accepted: list[list[str]]  # For each question.
    maths: bool
    corpus: str  # A hash of its listing.


type Repository = Image | SourceRelease | Checkout | InlineFiles


class Task(Struct, frozen=True):
    id: str
    statement: str
    repository: Repository
    # The agent's sandbox never receives anything below.
    gold_patch: str = ""  # A diff that solves the task. Validation needs it.
    test_patch: str = ""  # A diff that adds the hidden tests.
    test_command: str = ""  # It runs them.
    log_parser: str = ""  # The name of swebench's parser for its output, such as parse_log_pytest.
    fail_to_pass: list[str] = []  # The tests that a solution must make pass.
    pass_to_pass: list[str] = []  # The tests that it must not break.
    reinstall: str = ""  # Runs between the patch and the tests, offline.
    eval_script: str | None = None  # The data set's own: it reinstalls, adds the tests, runs them.
    repo: str = ""
    difficulty: str = ""  # The data set's label.
    answers: Answers | None = None


def image_of(repository: Repository) -> Image | None:
    """The image that must be obtained for it."""
    if isinstance(repository, Checkout) and repository.image:
        return Image(repository.image)
    return repository if isinstance(repository, Image) else None
