"""From the log of a test run, and its witness's record, to the two verdicts."""

import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass

from autocompact.tasks.official import PARSERS, grading, python_parsers, spec_for
from autocompact.tasks.task import Task

_PASSING = {"PASSED", "XFAIL"}
_KEPT = _PASSING | {"SKIPPED"}
_FAILING = {"FAILED", "ERROR"}
_OWN_RUNNERS = {
    python_parsers.parse_log_django: "unittest",
    python_parsers.parse_log_sympy: "sympy",
}


@dataclass(frozen=True)
class Verdict:
    official: bool
    failed: list[str]  # The required tests that do not hold under the stricter rules.
    witnessed: bool

    @property
    def strict(self) -> bool:
        return self.official and not self.failed


def judge_run(task: Task, log: str, record: str = "") -> Verdict:
    if _runner(task) == "sympy":
        log = re.sub(r"(?m)^(.{500}).+", r"\1", log)  # Its parser is quadratic in a line's length.
    statuses = _logged(task, log)
    lists = {"FAIL_TO_PASS": task.fail_to_pass, "PASS_TO_PASS": task.pass_to_pass}
    status = grading.get_resolution_status(grading.get_eval_tests_report(statuses, lists))
    if (seen := _witnessed(task, record)) is None:
        # The parsers believe a test's last line, and a patch can print one after the failure.
        bad = "\n".join(line for line in log.split("\n") if re.search("FAIL|ERROR", line))
        statuses |= {name: said for name, said in parse(task, bad).items() if said in _FAILING}
    failed = [
        test
        for test in task.fail_to_pass
        if not holds(test, statuses, _PASSING) or not (seen is None or holds(test, seen, _PASSING))
    ]
    # These lists hold scraps of output too, so the witness can only speak against them.
    failed += [
        test
        for test in task.pass_to_pass
        if not holds(test, statuses, _KEPT) or (seen or {}).get(test) in _FAILING
    ]
    return Verdict(status == "RESOLVED_FULL", failed, seen is not None)


def holds(test: str, statuses: Mapping[str, str], allowed: set[str] = _PASSING) -> bool:
    if test in statuses or test.count("[") <= test.count("]"):
        return statuses.get(test) in allowed
    # The data set cut this id at a space, so it stands for every test that it begins.
    found = {status for name, status in statuses.items() if name.startswith(test)}
    return bool(found) and found <= allowed


def parse(task: Task, text: str) -> dict[str, str]:
    try:
        return dict(PARSERS[task.log_parser](text, spec_for(task.id, task.log_parser)))
    except IndexError, ValueError:
        return {}  # The patch can print lines that trip a parser. That must not stop a run.


def _logged(task: Task, log: str) -> dict[str, str]:
    with tempfile.NamedTemporaryFile("w", errors="replace", newline="") as file:
        file.write(log)
        file.flush()
        try:
            return dict(grading.get_logs_eval(spec_for(task.id, task.log_parser), file.name)[0])
        except IndexError, ValueError:
            return {}


def _runner(task: Task) -> str:
    return _OWN_RUNNERS.get(PARSERS[task.log_parser], "pytest")


def _witnessed(task: Task, record: str) -> dict[str, str] | None:
    """None if the tests did not run under a runner that the witness knows."""
    runner = _runner(task)
    results = re.findall(rf"^{runner}\t(\w+)\t(.*)$", record, re.MULTILINE)
    if not results or PARSERS[task.log_parser].__module__ != python_parsers.__name__:
        return None
    if runner != "pytest":
        return {name: status for status, name in results}
    # Each parser shortens ids in its own way. Where two become one, the failure must come last.
    results.sort(key=lambda result: result[0] in _FAILING)
    seen = parse(task, "\n".join(f"{status} {name}" for status, name in results))
    return {name: status for status, name in results if status == "XFAIL"} | seen
