"""Grades the answers to questions: by exact match and F1, or as mathematics."""

import json
import re
import shlex
import string
from collections import Counter
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

from msgspec.structs import replace

from autocompact.environments.sandboxes import Sandboxes
from autocompact.environments.workspace import SECONDS
from autocompact.episode import Grade
from autocompact.errors import UserError
from autocompact.tasks.questions import ANSWER_FILE
from autocompact.tasks.task import Answers, InlineFiles, Task

_ANSWER_BYTES = 1 << 16
# It evaluates what the model wrote, so it runs in a sandbox. It prints the verdicts last.
_MATHS = """\
import json, sys
sys.path.append(sys.argv[1])
from math_verify import parse, verify
def read(text):
    return parse(text if "$" in text or "boxed" in text else f"${text}$")
pairs = json.load(sys.stdin)
verdicts = [any(verify(read(a), read(text)) for a in right) for right, text in pairs]
print("\\n" + json.dumps(verdicts))
"""


async def grade_answers(task: Task, answers: Answers, patch: bytes, sandboxes: Sandboxes) -> Grade:
    libraries = _libraries() if answers.maths else None
    bare = replace(task, repository=InlineFiles({}, libraries=libraries))
    async with sandboxes.open(bare) as workspace:
        if patch.strip() and (applied := await workspace.apply(patch)).exit_code:
            return Grade(False, f"The patch does not apply: {applied.text}")
        command = (
            f"[ -f {ANSWER_FILE} -a ! -L {ANSWER_FILE} ] && head -c {_ANSWER_BYTES} {ANSWER_FILE}"
        )
        text = (await workspace.sandbox.run(command, SECONDS, _ANSWER_BYTES)).text
        pairs = list(zip(answers.accepted, given_answers(text, len(answers.accepted)), strict=True))
        if libraries:
            # With -I, no module that the patch has added is imported.
            command = shlex.join(["python", "-I", "-c", _MATHS, libraries])
            result = await workspace.sandbox.run(
                command, SECONDS, 1 << 16, json.dumps(pairs).encode()
            )
            exact = overlap = json.loads(result.expect("math-verify").splitlines()[-1])
        else:
            exact = [any(_words(a) == _words(given) for a in right) for right, given in pairs]
            overlap = [max(f1(a, given) for a in right) for right, given in pairs]
    lines = [
        f"{'right' if won else 'wrong'}: {given!r}, for {' or '.join(map(repr, right))}"
        for won, (right, given) in zip(exact, pairs, strict=True)
    ]
    scores = {"exact_match": fmean(exact), "f1": fmean(overlap)}
    return Grade(all(exact), "\n".join(lines), all(exact), scores=scores)


def given_answers(text: str, count: int) -> list[str]:
    """A blank line leaves a question out, unless there are just enough lines without them."""
    lines = [line.strip() for line in text.removeprefix("\ufeff").split("\n")]
    filled = [line for line in lines if line]
    lines = filled if len(filled) >= count else lines
    lines = (lines + [""] * count)[:count]
    if count > 1:  # The questions were numbered, so the answers may be.
        return [re.sub(rf"^{number}[.):]\s+", "", line) for number, line in enumerate(lines, 1)]
    return lines


def f1(right: str, given: str) -> float:
    wanted, found = Counter(_words(right)), Counter(_words(given))
    return 2 * (wanted & found).total() / (wanted.total() + found.total())


def _words(text: str) -> Sequence[str]:
    """As SQuAD compares: without case, punctuation or articles, unless nothing else is there."""
    words = text.casefold().translate(str.maketrans("", "", string.punctuation)).split()
    return [word for word in words if word not in ("a", "an", "the")] or words or text.split()


def _libraries() -> str:
    if not ((found := find_spec("math_verify")) and found.origin):
        raise UserError(
            "maths answers need math-verify: install autocompact with its `maths` extra"
        )
    return str(Path(found.origin).resolve().parents[1])
