"""Records test results from inside the test runner, where printed text cannot reach them.

The grader copies this file into its sandbox, and the task's own Python loads it at start-up. That
may be as old as 3.5, and its tests may look at what is imported, so this stays plain and silent.
"""

import posix  # Tests replace the functions of `os`.
import sys
from importlib.machinery import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

RECORD = "/.witness/record"
RUNNERS = {"pytest": "pytest", "_pytest": "pytest", "django": "unittest", "unittest": "unittest"}
RUNNERS["sympy"] = "sympy"


def record(runner: str, status: str, name: str = "") -> None:
    line = "\t".join([runner, status, name.replace("\n", " ")]) + "\n"
    try:
        file = posix.open(RECORD, posix.O_WRONLY | posix.O_APPEND)
        try:
            posix.write(file, line.encode("utf-8", "replace"))
        finally:
            posix.close(file)
    except OSError:
        pass


def watch_pytest(module: "Any") -> None:
    original = module.Session.pytest_runtest_logreport

    # The plugin system reads this signature, and the original's attributes.
    def pytest_runtest_logreport(self: "Any", report: "Any") -> "Any":
        status = None
        if hasattr(report, "context"):
            pass  # A subtest, which the data sets do not count.
        elif report.passed and report.when == "call":
            status = "PASSED"
        elif report.failed and str(self.config.rootdir).startswith("/testbed"):
            status = "FAILED"  # Elsewhere it is a run that a test of pytest's own has started.
        elif report.skipped and hasattr(report, "wasxfail") and "xfail" in report.keywords:
            status = "XFAIL"  # Without the mark, the code under test may have asked for it.
        if status:
            shown = self.config.cwd_relative_nodeid(report.nodeid).replace("::()", "")
            for name in {report.nodeid, shown}:
                record("pytest", status, name)
        return original(self, report)

    pytest_runtest_logreport.__dict__.update(original.__dict__)
    module.Session.pytest_runtest_logreport = pytest_runtest_logreport


def watch_methods(kind: "Any", runner: str, statuses: "Any", names_of: "Any") -> None:
    def watch(method: str) -> None:
        original = getattr(kind, method)

        def watched(self: "Any", *given: "Any", **named: "Any") -> "Any":
            for name in filter(None, names_of(self, *given)):
                record(runner, statuses[method], str(name).strip())
            return original(self, *given, **named)

        setattr(kind, method, watched)

    for method in statuses:
        watch(method)


def watch_unittest(module: "Any") -> None:
    def names_of(result: "Any", test: "Any" = None, *more: "Any") -> "Any":
        # The log names a test by its docstring, if it has one.
        return str(test), getattr(test, "shortDescription", str)()

    statuses = {"addSuccess": "PASSED", "addFailure": "FAILED", "addError": "FAILED"}
    watch_methods(module.TestResult, "unittest", statuses, names_of)


def watch_sympy(module: "Any") -> None:
    def names_of(reporter: "Any", *more: "Any") -> "Any":
        return [getattr(getattr(reporter, "_active_f", None), "__name__", "")]

    statuses = {"test_pass": "PASSED", "test_fail": "FAILED", "test_exception": "FAILED"}
    watch_methods(module.PyTestReporter, "sympy", statuses, names_of)


WATCHERS = {
    "_pytest.main": watch_pytest,
    "unittest.result": watch_unittest,
    "sympy.testing.runtests": watch_sympy,
    "sympy.utilities.runtests": watch_sympy,
}


class Finder:
    """Notes a runner before any of its code runs, and watches it once it is loaded."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name in RUNNERS:
            record(RUNNERS[name], "STARTED")
        spec = PathFinder.find_spec(name, path) if name in WATCHERS else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: "Any") -> None:
                execute(module)
                try:
                    WATCHERS[name](module)
                except AttributeError:
                    record("witness", "BLIND", name)  # The tests must still run as they would.

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


if __name__ == "autocompact_witness":
    sys.meta_path.insert(0, Finder())
