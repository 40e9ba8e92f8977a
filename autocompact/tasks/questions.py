"""Makes tasks from questions and their answers.

The agent writes its answers to a file, so that they are graded from its patch like any other work.
"""

import difflib
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from autocompact.errors import UserError
from autocompact.tasks.task import CORPUS, Answers, InlineFiles, Task
from autocompact.utils.hashing import digest

ANSWER_FILE = "answer.txt"
type Text = Annotated[str, Meta(pattern=r"\S")]
type Answer = Text | int | float


class _Row(Struct):
    question: Text
    answer: Answer | Annotated[list[Answer], Meta(min_length=1)]  # Any one in a list is right.


def is_question(row: Any) -> bool:
    """Return whether a row holds a question, and not a coding task."""
    keys = {str(key).lower() for key in row} if isinstance(row, dict) else set()
    return "question" in keys and "problem_statement" not in keys


def question_tasks(
    rows: Iterable[tuple[str, Any]], per_task: int, corpus: Path | None, maths: bool
) -> Iterator[Task]:
    """Yield a task for every `per_task` questions.

    A task's id is a hash of its questions, so that it does not depend on their place in the file.
    """
    repository, seen = InlineFiles({}, str(corpus) if corpus else None), set()
    listing = _listing(corpus) if corpus else ""
    read = map(_read, rows)
    while batch := list(islice(read, per_task)):
        questions = [row.question.strip() for _, row in batch]
        if (name := f"question-{digest(questions)[:12]}") in seen:
            raise UserError(f"{batch[0][0]}: this question occurs twice")
        seen.add(name)
        accepted = [_accepted(row) for _, row in batch]
        lines = [f"{answers[0]}\n" for answers in accepted]
        gold = difflib.unified_diff([], lines, "/dev/null", f"b/{ANSWER_FILE}")
        statement = _statement(questions, bool(corpus), maths)
        answers = Answers(accepted, maths, listing)
        yield Task(name, statement, repository, gold_patch="".join(gold), answers=answers)


def _read(placed: tuple[str, Any]) -> tuple[str, _Row]:
    place, row = placed
    try:
        fields = {key.lower(): value for key, value in msgspec.convert(row, dict[str, Any]).items()}
        return place, msgspec.convert({"answer": fields.get("answers"), **fields}, _Row)
    except msgspec.ValidationError as error:
        raise UserError(f"{place}: a row needs `question` and `answer`: {error}") from error


def _accepted(row: _Row) -> list[str]:
    listed = row.answer if isinstance(row.answer, list) else [row.answer]
    return [" ".join(str(answer).split()) for answer in listed]


def _listing(corpus: Path) -> str:
    """Return a hash of the corpus's file names and sizes.

    They stand in for the content, which may be many gigabytes.
    """
    files = sorted(filter(Path.is_file, corpus.rglob("*")))
    return digest([(str(path.relative_to(corpus)), path.stat().st_size) for path in files])


def _statement(questions: list[str], has_corpus: bool, maths: bool) -> str:
    """Return the task's statement: the questions, and how to hand in the answers."""
    several = len(questions) > 1
    asked = [f"{n}. {text}" for n, text in enumerate(questions, 1)] if several else questions
    form = "a number or a LaTeX expression" if maths else "as few words as will do"
    lines = "one line for each question, in their order" if several else "on one line"
    search = [f"The facts are in the files in {CORPUS}/. Search them from your shell."] * has_corpus
    closing = f"Write the answer to {ANSWER_FILE}, {lines}: {form}, and nothing else. Then submit."
    return "\n\n".join([*asked, *search, closing])
