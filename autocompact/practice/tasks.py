"""Generated practice repositories, on which compacting at the right moment pays.

A task has two phases: follow one to three documents to a number, then one to three modules to
the line that should hold it. Every file is filler around one useful line, so that most tasks
overflow the quickstart's window unless the documents are compacted away.
"""

import difflib
import random
from collections.abc import Callable
from functools import partial

from autocompact.tasks.task import InlineFiles, Task

DOCUMENTS = (
    "alder aspen beech birch cedar cherry elm fir hazel holly juniper larch laurel linden maple "
    "oak olive pine poplar rowan spruce walnut willow yew"
).split()
MODULES = (
    "badger beaver bison crane dingo eagle ferret gecko heron ibis jackal koala lemur lynx marten "
    "newt otter panda quail raven stoat tapir viper wombat"
).split()
FILLER = (
    "about again always because before between builds changes draft early later meeting notes "
    "often older pending people plans rarely release review still team weekly"
).split()
VALUES = range(10, 26)
FILLER_WORDS = 20
UNSET = "None"
_FILLING = {2: 40, 3: 20, 4: 11}  # For each count of documents, the filler that fills the window.
_MODULE_FILLER = 38

_TEST = """\
import sys
sys.path.insert(0, "src")
from {module} import LIMIT
print("PASSED" if LIMIT == {value} else "FAILED", "check.py::limit")
"""


def document_path(name: str) -> str:
    """Return a document's path in a practice repository."""
    return f"docs/{name}.md"


def module_path(name: str) -> str:
    """Return a module's path in a practice repository."""
    return f"src/{name}.py"


def practice_task(split: str, number: int, filler_words: int = FILLER_WORDS) -> Task:
    """Generate a split's task of that number. Each split has a random stream of its own."""
    rng = random.Random(f"{split}:{number}")
    documents = rng.sample(DOCUMENTS, rng.randint(1, 3))
    modules = rng.sample(MODULES, rng.randint(1, 3))
    return _task(f"practice-{split}-{number}", rng, documents, modules, filler_words, filler_words)


def timing_task(split: str, number: int, short_share: float = 0.25) -> Task:
    """Generate a task that has one right moment to compact, or a short task that needs none.

    A long task's documents fill the window, so the moment is after the last of them. Before it the
    number is unknown, and the next file overflows the window.
    """
    rng = random.Random(f"timing:{split}:{number}")
    if short := rng.random() < short_share:
        count, filler = rng.randint(1, 2), min(_FILLING.values())
    else:
        count, filler = rng.choice([*_FILLING.items()])
    names = rng.sample(DOCUMENTS, count), rng.sample(MODULES, 1 if short else rng.randint(1, 2))
    name = f"{'short' if short else f'moment{count}'}-{split}-{number}"
    return _task(name, rng, *names, filler, _MODULE_FILLER)


GENERATORS: dict[str, Callable[[str, int], Task]] = {
    "phases": practice_task,
    "timing": timing_task,
    "short": partial(timing_task, short_share=1),
}


def _task(
    name: str, rng: random.Random, documents: list[str], modules: list[str], *fillers: int
) -> Task:
    """Build a task. `fillers` are the numbers of filler words in a document and in a module."""
    value = rng.choice(VALUES)

    def among_filler(path: str, line: str) -> str:
        filler_words = fillers[path.endswith(".py")]
        words = [f" {word}" for word in rng.choices(FILLER, k=filler_words)]
        cut = rng.randint(0, filler_words)
        return f"#{''.join(words[:cut])}\n{line}\n#{''.join(words[cut:])}\n"

    facts = [*(f"See {name}." for name in documents[1:]), f"The limit is {value}."]
    code = [*(f"from {name} import LIMIT" for name in modules[1:]), f"LIMIT = {UNSET}"]
    paths = [*map(document_path, documents), *map(module_path, modules)]
    files = {path: among_filler(path, line) for path, line in zip(paths, facts + code, strict=True)}
    broken = files[paths[-1]]
    return Task(
        id=name,
        statement=f"Document {documents[0]} leads to the limit that module {modules[0]} needs.",
        repository=InlineFiles(files),
        gold_patch=_diff(paths[-1], broken, broken.replace(UNSET, str(value))),
        test_patch=_diff("check.py", "", _TEST.format(module=modules[0], value=value)),
        test_command="python -S check.py",
        log_parser="parse_log_pytest",
        fail_to_pass=["check.py::limit"],
        pass_to_pass=[],
    )


def _diff(path: str, old: str, new: str) -> str:
    source = f"a/{path}" if old else "/dev/null"
    lines = difflib.unified_diff(old.splitlines(True), new.splitlines(True), source, f"b/{path}")
    return "".join(lines)
