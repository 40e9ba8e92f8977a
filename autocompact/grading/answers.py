"""Grades the answers to questions: by exact match and F1, or as mathematics."""

import dataclasses
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

from msgspec.structs import replace

from autocompact.environments.workspace import SECONDS
from autocompact.episode import Grade
from autocompact.errors import InfrastructureError, UserError
from autocompact.grading.base import Submission
from autocompact.sandbox.base import Sandbox, shell
from autocompact.tasks.questions import ANSWER_FILE
from autocompact.tasks.task import Answers, InlineFiles

_ANSWER_BYTES, _OUTPUT_BYTES = 1 << 16, 1 << 22
_PUNCTUATION = re.compile(r"((?<=\d)[./](?=\d)|(?<!\S)-(?=\d))|[^\w\s]|_")
# This program evaluates what the model wrote, so it runs in a sandbox.
_MATHS = """\
import json, sys
sys.path.append(sys.argv[1])
from math_verify import parse, verify
def read(text):
    return parse(text if "$" in text or "boxed" in text else f"${text}$")
pairs = json.load(sys.stdin)
print("ready", flush=True)
for right, text in pairs:
    print("verdict", any(verify(read(a), read(text)) for a in right), flush=True)
"""


class AnswerGrader:
    """Grades a task that has questions in place of tests. All answers must be right."""

    async def grade(self, submission: Submission) -> Grade:
        """Compare the answer file that the patch writes with the accepted answers."""
        assert submission.task.answers
        return await _grade_answers(submission, submission.task.answers)


async def _grade_answers(submission: Submission, answers: Answers) -> Grade:
    libraries = _libraries() if answers.maths else None
    bare = replace(submission.task, repository=InlineFiles({}, libraries=libraries))
    async with dataclasses.replace(submission, task=bare, network=False).open() as sandbox:
        command = (
            f"[ -f {ANSWER_FILE} -a ! -L {ANSWER_FILE} ] && head -c {_ANSWER_BYTES} {ANSWER_FILE}"
        )
        text = (await sandbox.run(command, SECONDS, _ANSWER_BYTES)).text
        pairs = list(zip(answers.accepted, given_answers(text, len(answers.accepted)), strict=True))
        if libraries:
            exact = await _as_mathematics(sandbox, libraries, pairs)
            overlap = [float(won) for won in exact]
        else:
            exact = [any(_words(a) == _words(given) for a in right) for right, given in pairs]
            overlap = [max(f1(a, given) for a in right) for right, given in pairs]
    lines = [
        f"{'right' if won else 'wrong'}: {given!r}, for {' or '.join(map(repr, right))}"
        for won, (right, given) in zip(exact, pairs, strict=True)
    ]
    solved, wrong = all(exact), exact.count(False)
    reason = f"{wrong} of {len(exact)} answers are wrong" if wrong else ""
    output = "\n".join(lines)
    return Grade(solved, output, solved, exact_match=fmean(exact), f1=fmean(overlap), reason=reason)


async def _as_mathematics(
    sandbox: Sandbox, libraries: str, pairs: list[tuple[list[str], str]]
) -> list[bool]:
    """Return whether math-verify accepts each answer.

    An answer that exhausts the time or the memory is wrong, and so are those after it.
    """
    command = shell(t"python -I -c {_MATHS} {libraries}")  # -I keeps the patch's modules out.
    seconds = 60 + 10 * len(pairs)
    result = await sandbox.run(command, seconds, _OUTPUT_BYTES, json.dumps(pairs).encode())
    if "ready\n" not in result.text:
        raise InfrastructureError(f"math-verify did not start: {result.text[-500:]}")
    said = re.findall(r"(?m)^verdict (True|False)$", result.text)
    return [said[number : number + 1] == ["True"] for number in range(len(pairs))]


def given_answers(text: str, count: int) -> list[str]:
    """Return one answer for each of `count` questions, from the text of the answer file.

    A blank line skips a question, unless the other lines are enough to answer every question.
    """
    lines = [line.strip() for line in text.removeprefix("\ufeff").split("\n")]
    filled = [line for line in lines if line]
    lines = filled if len(filled) >= count else lines
    lines = (lines + [""] * count)[:count]
    if count > 1:  # The questions were numbered, so the answers may be.
        return [re.sub(rf"^{number}[.):]\s+", "", line) for number, line in enumerate(lines, 1)]
    return lines


def f1(right: str, given: str) -> float:
    """Return the F1 score of the given answer's words against those of the right answer."""
    wanted, found = Counter(_words(right)), Counter(_words(given))
    return 2 * (wanted & found).total() / (wanted.total() + found.total())


def _words(text: str) -> Sequence[str]:
    """Return the words of a text without case, punctuation or articles, as in SQuAD.

    Punctuation in a number stays, so that 1.5 differs from 15, and -2 from 2.
    """
    words = _PUNCTUATION.sub(r"\1", unicodedata.normalize("NFKC", text).casefold()).split()
    return [word for word in words if word not in ("a", "an", "the")] or words or text.split()


def _libraries() -> str:
    """Return the folder of packages in which math-verify is installed."""
    if not ((found := find_spec("math_verify")) and found.origin):
        raise UserError(
            "maths answers need math-verify: install autocompact with its `maths` extra"
        )
    return str(Path(found.origin).resolve().parents[1])
