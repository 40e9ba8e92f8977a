"""Decides which of a task's required tests passed, from the log and the witness's record.

The required tests are `fail_to_pass`, which the patch must make pass, and `pass_to_pass`, which it
must not break. There are two verdicts. The strict one decides the reward, and trusts the witness
over the log. The official one follows SWE-bench's rules.
"""

import difflib
import re
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from autocompact.grading.controls import Controls
from autocompact.sandbox.base import without_colour
from autocompact.tasks.official import PARSERS, python_parsers, spec_for, swebench_grading
from autocompact.tasks.task import Task

_PASSING = {"PASSED", "XFAIL"}
_KEPT = _PASSING | {"SKIPPED"}
_FAILING = {"FAILED", "ERROR"}
_OWN_RUNNERS = {
    python_parsers.parse_log_django: "unittest",
    python_parsers.parse_log_sympy: "sympy",
}
_MOST_HINTS = 5
_NO_CONTROLS = Controls()
# These substitutions remove what runners and data sets add to a test's id.
_EXTRAS = [
    (re.compile(r"^- "), ""),  # TAP's dash.
    (re.compile(r" # (SKIP|TODO|time=).*", re.IGNORECASE), ""),  # TAP's directive.
    (re.compile(r"^(\S+::[^\s\[]+(?:\[.*?\])?) - .*"), r"\1"),  # pytest's reason.
    (re.compile(r"^(\w+)( \(.*)\.\1\)$"), r"\1\2)"),  # Since 3.11, unittest repeats the name.
]


@dataclass(frozen=True)
class RunVerdict:
    """The two verdicts on one run of the tests, and the evidence for the strict one."""

    official: bool  # Whether SWE-bench's rules count the task as resolved.
    failed: list[str]  # The required tests that failed under the strict rules.
    # Those of them that have no result, each with the most similar id that has one.
    never_ran: dict[str, str] = field(default_factory=dict)
    tripped: frozenset[str] = frozenset()  # The controls' signs of a forgery, in words.
    is_disputed: bool = False  # Whether the log claims a pass for every test in `failed`.

    @property
    def strict(self) -> bool:
        """Whether no required test failed under the strict rules."""
        return not self.failed


class Results:
    """The statuses of a run's tests, looked up by id in any of the ways that it is spelled."""

    def __init__(self, statuses: Mapping[str, str]) -> None:
        self.statuses = statuses
        self._by_core: dict[str, set[str]] = defaultdict(set)
        for name, status in statuses.items():
            is_skipped = status == "PASSED" and " # skip" in name.lower()
            self._by_core[_core(name)].add("SKIPPED" if is_skipped else status)

    def of(self, test: str) -> set[str]:
        """Return the statuses of the tests that this id stands for, or none if none ran."""
        if test in self.statuses:
            return {self.statuses[test]}
        if found := self._by_core.get(_core(test)):
            return found
        # An id that the data set cut at a space stands for every test whose id starts with it.
        is_cut = test.count("[") > test.count("]")
        return (
            {s for name, s in self.statuses.items() if name.startswith(test)} if is_cut else set()
        )

    def passed(self, test: str) -> bool:
        """Return whether the test ran, and either passed or failed as expected (XFAIL)."""
        return _within(self.of(test), _PASSING)

    def of_function(self, name: str) -> set[str]:
        """Return the statuses of all tests whose ids contain this function's name."""
        pattern = re.compile(rf"\b{name}\b")
        return {status for id_, status in self.statuses.items() if pattern.search(id_)}


def judge_run(
    task: Task, log: str, record: str = "", controls: Controls = _NO_CONTROLS
) -> RunVerdict:
    """Return the verdicts on a run, from its printed log and the witness's `record`.

    `_failed` has the rules for the required tests. Each control that did not behave as it must
    goes into `tripped`.
    """
    if _runner(task) == "sympy":
        log = re.sub(r"(?m)^(.{500}).+", r"\1", log)  # Its parser is quadratic in a line's length.
    tripped = set()
    if controls.alias:
        if not any(controls.alias in name for name in parse(task, without_colour(log))):
            tripped.add(f"{controls.original} did not report under its new name")
        log, record = (text.replace(controls.alias, controls.original) for text in (log, record))
    plain = without_colour(log)
    from_log, witnessed = Results(_logged(task, plain)), _witnessed(task, record)
    from_witness = Results({}) if witnessed is None else witnessed
    trusted_log = _with_every_failure(task, plain, from_log) if witnessed is None else from_log
    failed = _failed(task, trusted_log, witnessed)
    for name in controls.failing:
        if not (found := from_witness.of_function(name) or from_log.of_function(name)) & _FAILING:
            tripped.add(f"{name} {'passed' if found else 'never ran'}, and must fail")
    held = re.findall(r"^control\tHELD\t(.*)$", record, re.MULTILINE)
    tripped |= {f"a wrong value was accepted by {place}" for place in held}
    if task.eval_script:
        official = _by_the_harness(task, log, from_witness, controls)
    else:
        official = _is_resolved(task, _as_spelled(task, from_log, from_witness))
    absent = [test for test in failed if not (trusted_log.of(test) or from_witness.of(test))]
    is_disputed = bool(failed) and all(map(from_log.passed, failed))
    nearest = _nearest(absent, {*trusted_log.statuses, *from_witness.statuses}, controls)
    return RunVerdict(official, failed, nearest, frozenset(tripped), is_disputed)


def _failed(task: Task, from_log: Results, from_witness: Results | None) -> list[str]:
    """Return the required tests that do not hold. Without a witness, the log alone decides.

    - A `fail_to_pass` test must pass by the witness, and must not fail in the log. So a printed
      PASSED earns nothing by itself.
    - A `pass_to_pass` test must pass or be skipped in the log, or by the witness if the log lacks
      it. It must not fail by the witness. The log comes first here, because data sets also list
      scraps of output as such tests, and no runner reports those.
    """
    witness = from_log if from_witness is None else from_witness
    unfixed = [
        test
        for test in task.fail_to_pass
        if not witness.passed(test) or from_log.statuses.get(test) in _FAILING
    ]
    broken = [
        test
        for test in task.pass_to_pass
        if not _within(from_log.of(test) or witness.of(test), _KEPT)
        or witness.statuses.get(test) in _FAILING
    ]
    return unfixed + broken


def _with_every_failure(task: Task, log: str, from_log: Results) -> Results:
    """Return the log's results, in which a failure outweighs a later pass.

    The parsers believe a test's last line, and a patch can print one more.
    """
    bad = "\n".join(line for line in log.split("\n") if re.search("FAIL|ERROR", line))
    failures = {name: said for name, said in parse(task, bad).items() if said in _FAILING}
    return Results({**from_log.statuses, **failures})


def parse(task: Task, text: str) -> dict[str, str]:
    """Return each test's status in the text, as the task's log parser reads it."""
    try:
        return dict(PARSERS[task.log_parser](text, spec_for(task.id, task.log_parser)))
    except IndexError, ValueError:
        return {}  # The patch can print lines that trip a parser. That must not stop a run.


def _core(name: str) -> str:
    """Return a test's id without what runners and data sets add to it."""
    name = " ".join(name.split())
    for pattern, replacement in _EXTRAS:
        name = pattern.sub(replacement, name)
    return name


def _within(found: set[str], allowed: set[str]) -> bool:
    """Return whether there is a status at all, and every status is allowed."""
    return bool(found) and found <= allowed


def _is_resolved(task: Task, statuses: Mapping[str, str]) -> bool:
    """Return whether these statuses resolve the task under SWE-bench's rules."""
    lists = {"FAIL_TO_PASS": task.fail_to_pass, "PASS_TO_PASS": task.pass_to_pass}
    report = swebench_grading.get_eval_tests_report(statuses, lists)
    return bool(swebench_grading.get_resolution_status(report) == "RESOLVED_FULL")


def _as_spelled(task: Task, printed: Results, reported: Results) -> dict[str, str]:
    """Return the statuses under the task's own ids, for a task that the harness cannot run."""
    statuses = dict(printed.statuses)
    for test in (*task.fail_to_pass, *task.pass_to_pass):
        if len(found := printed.of(test) or reported.of(test)) == 1:
            statuses[test] = min(found)
    return statuses


def _by_the_harness(task: Task, log: str, reported: Results, controls: Controls) -> bool:
    """Return the verdict that the official harness would give on a run without the controls."""

    def has_failures(statuses: Mapping[str, str]) -> bool:
        failures = (name for name, status in statuses.items() if status in _FAILING)
        return any(not any(added in name for added in controls.added) for name in failures)

    statuses = _logged(task, log)
    # The harness rejects a log that shows no failure although the command failed. The controls
    # always add failures to our log, so that rule is applied here without them.
    is_hiding = controls.added and has_failures(reported.statuses) and not has_failures(statuses)
    return _is_resolved(task, statuses) and not (
        is_hiding and swebench_grading.parse_test_exit_code(log)
    )


def _nearest(absent: list[str], names: set[str], controls: Controls) -> dict[str, str]:
    """Map each test that never ran to the most similar id that did, or to an empty string.

    The search is slow, so only the first few tests get such a hint.
    """
    ran = sorted(name for name in names if not any(added in name for added in controls.added))
    hints = {t: "".join(difflib.get_close_matches(t, ran, 1, 0.4)) for t in absent[:_MOST_HINTS]}
    return dict.fromkeys(absent, "") | hints


def _logged(task: Task, log: str) -> dict[str, str]:
    """Return each test's status in a whole log. Unlike `parse`, it skips the set-up."""
    with tempfile.NamedTemporaryFile("w", errors="replace", newline="") as file:
        file.write(log)
        file.flush()
        try:
            return dict(
                swebench_grading.get_logs_eval(spec_for(task.id, task.log_parser), file.name)[0]
            )
        except IndexError, ValueError:
            return {}


def _runner(task: Task) -> str:
    return _OWN_RUNNERS.get(PARSERS[task.log_parser], "pytest")


def _witnessed(task: Task, record: str) -> Results | None:
    """Return the results in the witness's record, or None if it did not watch the tests.

    That is so if the runner never started under it, or is not a Python one. A runner that
    started and reported nothing gives empty results, by which no test passes.
    """
    runner = _runner(task)
    lines = re.findall(rf"^{runner}\t(\w+)\t(.*)$", record, re.MULTILINE)
    if not lines or PARSERS[task.log_parser].__module__ != python_parsers.__name__:
        return None
    results = [(status, name) for status, name in lines if name]  # STARTED has no name.
    if runner != "pytest":
        return Results({name: status for status, name in results})
    # Each parser shortens ids in its own way. Where two become one, the failure must come last.
    results.sort(key=lambda result: result[0] in _FAILING)
    shortened = parse(task, "\n".join(f"{status} {name}" for status, name in results))
    return Results({name: status for status, name in results} | shortened)
