"""The witness, which records test results inside the test runner, so that no print can fake them.

It wraps the reporting methods of pytest, unittest and sympy's runner, and appends each result to
the file `RECORD`, which `verdict.judge_run` reads.

The grader copies this file into its sandbox, and the task's own Python loads it at start-up,
through `WITNESS_HOOK` in environments/sanitize.py. That Python may be as old as 3.5, and the tests
may look at what is imported. So this file uses old syntax, imports little and prints nothing.
"""

import posix  # This stands in for `os`, whose functions tests may replace.
import sys
from importlib.machinery import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

RECORD = "/.witness/record"
GUARDED = "/.witness/guarded"  # This file exists if the controls were added to the tests.
FALSE_ASSERTIONS = {
    "assertEqual": (1, 2),
    "assertNotEqual": (1, 1),
    "assertAlmostEqual": (1, 2),
    "assertCountEqual": ([1], [2]),
    "assertTrue": (False,),
    "assertFalse": (True,),
    "assertIs": (1, None),
    "assertIsNone": (1,),
    "assertIn": (1, []),
    "assertNotIn": (1, [1]),
    "assertIsInstance": (1, str),
    "assertRaises": (ValueError, int),
    "assertRaisesRegex": (ValueError, "a", int),
    "assertRaisesMessage": (ValueError, "a", int),
}
RUNNERS = {"pytest": "pytest", "_pytest": "pytest", "django": "unittest", "unittest": "unittest"}
RUNNERS["sympy"] = "sympy"


def record(runner: str, status: str, name: str = "") -> None:
    """Append a line to the record: the runner, the status and the test's name, between tabs."""
    line = "\t".join([runner, status, name.replace("\n", " ")]) + "\n"
    try:
        file = posix.open(RECORD, posix.O_WRONLY | posix.O_APPEND)
        try:
            posix.write(file, line.encode("utf-8", "replace"))
        finally:
            posix.close(file)
    except OSError:
        pass


class Wrong:
    """Wraps a check of a wrong value, and records "HELD" if the check does not raise.

    The test goes on either way.
    """

    def __init__(self, place: str) -> None:
        self.place = place

    def __enter__(self) -> None:
        pass

    def __exit__(self, error: "Any", *more: "Any") -> bool:
        if error is None:
            record("control", "HELD", self.place)
        return True


def try_assertions(case: "Any") -> None:
    """Try each assertion of a unittest case with false arguments, and record any that holds.

    It also wraps `assertEqual`, to catch a compared value that claims to equal everything.
    """
    kinds = [k for k in type(case).__mro__ if k.__module__.startswith(("unittest", "django.test"))]
    if not kinds:
        return
    for name in {name for kind in kinds for name in vars(kind) if name.startswith("assert")}:
        if "Logs" not in name:  # All others raise if they are given no arguments.
            with Wrong(name):
                getattr(case, name)(*FALSE_ASSERTIONS.get(name, ()))
    original = case.assertEqual

    def assert_equal(first: "Any", second: "Any", *more: "Any", **named: "Any") -> "Any":
        caller = sys._getframe(1)
        for value in (first, second):
            with Wrong(caller.f_code.co_name + ", line " + str(caller.f_lineno)):
                ["no such text 73915", 73915.25].index(value)
        return original(first, second, *more, **named)

    case.assertEqual = assert_equal


def is_guarded() -> bool:
    """Return whether the controls were added to this run's tests."""
    return posix.access(GUARDED, posix.F_OK)


def watch_pytest(module: "Any") -> None:
    """Make pytest record each result, and run only one case of a parametrized control."""
    original = module.Session.pytest_runtest_logreport

    # The plugin system reads this signature, and the original's attributes.
    def pytest_runtest_logreport(self: "Any", report: "Any") -> "Any":
        status = None
        if hasattr(report, "context"):
            pass  # This is a subtest, which the data sets do not count.
        elif report.passed and report.when == "call":
            status = "PASSED"
        elif report.failed and str(self.config.rootdir).startswith("/testbed"):
            status = "FAILED"  # Outside /testbed, it is an inner run of one of pytest's own tests.
            if is_guarded():  # A control must not end the run.
                self.config.option.maxfail = 0
        elif report.skipped and hasattr(report, "wasxfail") and "xfail" in report.keywords:
            status = "XFAIL"  # Without the mark, the code under test may have asked for it.
        if status:
            shown = self.config.cwd_relative_nodeid(report.nodeid).replace("::()", "")
            for name in {report.nodeid, shown}:
                record("pytest", status, name)
        return original(self, report)

    pytest_runtest_logreport.__dict__.update(original.__dict__)
    module.Session.pytest_runtest_logreport = pytest_runtest_logreport
    all_items = module.Session.genitems

    def genitems(self: "Any", node: "Any") -> "Any":
        for item in all_items(self, node):
            case = getattr(item.function, "only_case", "") if hasattr(item, "callspec") else ""
            if not isinstance(case, str) or case in item.nodeid:
                yield item

    if is_guarded():
        module.Session.genitems = genitems


def watch_methods(kind: "Any", runner: str, statuses: "Any", names_of: "Any") -> None:
    """Make each method of the class `kind` that `statuses` names record its status.

    `names_of` is given the method's arguments, and returns the names of the test.
    """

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
    """Make unittest, which Django's runner builds on, record each result."""

    def names_of(result: "Any", test: "Any" = None, *more: "Any") -> "Any":
        if more[1:] == (None,):  # A subtest that passed says nothing of its test.
            return ()
        # The log names a test by its docstring, if it has one.
        return str(test), getattr(test, "shortDescription", str)()

    statuses = {"addSuccess": "PASSED", "addFailure": "FAILED", "addError": "FAILED"}
    statuses["addSubTest"] = "FAILED"
    watch_methods(module.TestResult, "unittest", statuses, names_of)


def watch_sympy(module: "Any") -> None:
    """Make sympy's own test runner record each result."""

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
    """An import hook that records a test runner's start, and wraps the runner once it is loaded."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        """Return a spec that wraps a runner's module after it loads, or None for other modules."""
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
