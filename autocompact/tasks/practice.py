"""Generated practice repositories, on which compacting at the right moment pays.

A task has two phases: follow one to three documents to a number, then one to three modules to
the line that should hold it. Every file is filler around one useful line, so that most tasks
overflow the quickstart's window unless the documents are compacted away.
"""

import difflib
import random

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

_TEST = """\
import sys
sys.path.insert(0, "src")
from {module} import LIMIT
print("PASSED" if LIMIT == {value} else "FAILED", "check.py::limit")
"""


def document_path(name: str) -> str:
    return f"docs/{name}.md"


def module_path(name: str) -> str:
    return f"src/{name}.py"


def practice_task(split: str, number: int, filler_words: int = FILLER_WORDS) -> Task:
    """Each split draws from a random stream of its own."""
    rng = random.Random(f"{split}:{number}")
    documents = rng.sample(DOCUMENTS, rng.randint(1, 3))
    modules = rng.sample(MODULES, rng.randint(1, 3))
    value = rng.choice(VALUES)

    def among_filler(line: str) -> str:
        words = [f" {word}" for word in rng.choices(FILLER, k=filler_words)]
        cut = rng.randint(0, filler_words)
        return f"#{''.join(words[:cut])}\n{line}\n#{''.join(words[cut:])}\n"

    facts = [*(f"See {name}." for name in documents[1:]), f"The limit is {value}."]
    code = [*(f"from {name} import LIMIT" for name in modules[1:]), f"LIMIT = {UNSET}"]
    paths = [*map(document_path, documents), *map(module_path, modules)]
    files = {path: among_filler(line) for path, line in zip(paths, facts + code, strict=True)}
    broken = files[paths[-1]]
    return Task(
        id=f"practice-{split}-{number}",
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
