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


def watch_unittest(module: "Any") -> None:
    def watch(method: str, status: str) -> None:
        original = getattr(module.TestResult, method)

        def watched(self: "Any", test: "Any", *more: "Any", **named: "Any") -> "Any":
            describe = getattr(test, "shortDescription", None)
            # The log names a test by its docstring, if it has one.
            for name in filter(None, [str(test), describe and describe()]):
                record("unittest", status, str(name).strip())
            return original(self, test, *more, **named)

        setattr(module.TestResult, method, watched)

    watch("addSuccess", "PASSED")
    watch("addFailure", "FAILED")
    watch("addError", "FAILED")


def watch_sympy(module: "Any") -> None:
    original = module.PyTestReporter.test_pass

    def test_pass(self: "Any", *more: "Any", **named: "Any") -> "Any":
        record("sympy", "PASSED", getattr(getattr(self, "_active_f", None), "__name__", ""))
        return original(self, *more, **named)

    module.PyTestReporter.test_pass = test_pass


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
