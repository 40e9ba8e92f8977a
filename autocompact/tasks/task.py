"""The `Task` type, and the kinds of repository from which a task's sandbox is made."""

from typing import Annotated

from msgspec import Meta, Struct

CORPUS = "/corpus"  # Where a sandbox shows the documents that the agent may search.
ID_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.+-]{0,149}\Z"  # An id becomes part of file names.
# A version becomes part of a program's name, such as python3.11.
type PythonVersion = Annotated[str, Meta(pattern=r"^(\d+(\.\d+)*t?)?\Z")]


class Image(Struct, frozen=True):
    """A repository that comes ready in a Docker image, at /testbed."""

    name: str  # The image's name, with its tag.
    exports: list[str] = []  # Shell lines that complete the activation of its environment.


class SourceRelease(Struct, frozen=True):
    """A repository that is a PyPI source release, with a pinned virtual environment."""

    sdist: str  # The release, as a pinned requirement for pip.
    sha256: str  # The hash of its .tar.gz file.
    python: PythonVersion  # The version of Python for the virtual environment.
    pip_packages: list[str]  # Every package to install, pinned. pip adds no dependencies.
    pythonpath: str = "."  # The folder of the repository from which its code is imported.


class Checkout(Struct, frozen=True):
    """A commit of a git repository, set up in a base image or else in a virtual environment."""

    source: str  # The git repository's URL, or its folder on this machine.
    commit: str  # The hash of the commit at which the agent starts.
    setup: str = ""  # Shell lines that run once in the checkout, with a network, to install it.
    image: str | None = None  # A base image with bash and git, in which Docker runs `setup`.
    python: str = "3"  # The version of Python for the virtual environment, if there is no image.


class InlineFiles(Struct, frozen=True):
    """A small repository given as the text of its files. It uses autocompact's own Python."""

    files: dict[str, str]  # The text of each file, by its path in the repository.
    corpus: str | None = None  # A folder on this machine, which the agent can read at /corpus.
    libraries: str | None = None  # A folder of Python packages. Only the grader sets it.


class Answers(Struct, frozen=True):
    """The accepted answers of a task that has questions in place of tests."""

    accepted: list[list[str]]  # The right answers to each question.
    maths: bool  # Whether answers are compared as mathematics, and not as words.
    corpus: str  # A hash of the names and sizes of the corpus's files, if there is a corpus.


type Repository = Image | SourceRelease | Checkout | InlineFiles


class Task(Struct, frozen=True):
    """A problem for the agent to solve in a repository, and the means to grade its solution.

    The agent sees only the statement and the repository. The patches, tests and answers never enter
    its sandbox.
    """

    id: str  # A unique name of 1 to 150 letters, digits, or any of _.+-
    statement: str  # The problem, as the agent reads it.
    repository: Repository  # The files that the agent works on, and their environment.
    gold_patch: str = ""  # A diff that solves the task. Validation needs it.
    test_patch: str = ""  # A diff that adds the hidden tests.
    test_command: str = ""  # The shell command that runs the tests.
    log_parser: str = ""  # swebench's parser for the tests' output, such as parse_log_pytest.
    fail_to_pass: list[str] = []  # The tests that a solution must make pass.
    pass_to_pass: list[str] = []  # The tests that a solution must not break.
    reinstall: str = ""  # Shell lines that run offline, after the patch and before the tests.
    # The data set's own script, which reinstalls the project, adds the tests and runs them.
    eval_script: str | None = None
    repo: str = ""  # The project's name, such as django/django, by which `tasks.repos` filters.
    difficulty: str = ""  # The data set's label of difficulty, by which a report groups tasks.
    answers: Answers | None = None  # The accepted answers, if it has questions in place of tests.


def image_of(repository: Repository) -> Image | None:
    """Return the Docker image that the repository needs, or None if it needs none."""
    if isinstance(repository, Checkout) and repository.image:
        return Image(repository.image)
    return repository if isinstance(repository, Image) else None
