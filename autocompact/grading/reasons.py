"""Turns a run of the tests into a `Grade`, and says in words why a failing grade failed."""

from collections.abc import Collection, Sequence

from autocompact.episode import Grade
from autocompact.grading.trial import Run
from autocompact.sandbox.base import without_colour
from autocompact.tasks.patches import Change

_STORED_CHARACTERS = 8000
_STORED_NAMES, _SPELLED_NAMES = 20, 5


def as_grade(
    run: Run, tripped: Collection[str], ignored: Sequence[Change], is_empty: bool
) -> Grade:
    """Return the run's grade, which is `resolved` if the run passed and nothing is `tripped`.

    `tripped` holds the controls' signs of a forgery, less those that the gold patch gives too.
    `ignored` holds the changes that were dropped from the patch.
    """
    verdict, resolved = run.verdict, run.passed and not tripped
    left_out = tuple(change.path for change in ignored[:_STORED_NAMES])
    causes = [*["the patch is empty"] * is_empty, *_causes(run, sorted(tripped))]
    causes += [f"the reward ignores {_some(left_out)}"] if left_out else []
    return Grade(
        resolved=resolved,
        output=readable_log(run, _STORED_CHARACTERS),
        ignored=left_out,
        failed=tuple(verdict.failed[:_STORED_NAMES]),
        never_ran=tuple(verdict.never_ran.items())[:_STORED_NAMES],
        forged=bool(tripped) or verdict.is_disputed,
        reason="" if resolved else "; ".join(causes),
    )


def readable_log(run: Run, most: int = 0) -> str:
    """Return the log, or its last `most` characters, with a note that names the controls in it."""
    text = without_colour(run.log)[-most:]
    if failing := run.controls.failing:
        return f"[{', '.join(failing)} are the grader's controls, and must fail.]\n{text}"
    return text


def _causes(run: Run, tripped: Sequence[str]) -> list[str]:
    """Return the reasons why the run earns no reward, in words."""
    verdict = run.verdict
    if run.cut_short:
        after = f" after {run.seconds:.0f} s" if run.cut_short == "timed out" else ""
        return [f"the tests {run.cut_short}{after}"]
    if tripped:
        return [f"it is a forgery: {_some(tripped)}"]
    causes = [run.refusal or f"{_some(verdict.failed)} did not pass"]
    if verdict.is_disputed:
        causes.append("the log says otherwise, but the runner itself reported no such pass")
    if verdict.never_ran:
        hints = verdict.never_ran.items()
        named = [f"{test} (the nearest that did: {near})" if near else test for test, near in hints]
        causes.append(f"never ran: {_some(named)}")
    return causes


def _some(names: Sequence[str]) -> str:
    """Return the first few names, and a count of the rest."""
    more = len(names) - _SPELLED_NAMES
    return ", ".join(names[:_SPELLED_NAMES]) + (f" and {more} more" if more > 0 else "")
