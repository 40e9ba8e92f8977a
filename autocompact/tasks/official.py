"""Imports the log parsers and grading rules of the official SWE-bench harness."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import ModuleType

from swebench.types import TestSpec

_HARNESS = "swebench.harness"


def _part(name: str) -> ModuleType:
    """Import one module of the harness without its `__init__`, which takes seconds.

    The package is left unimported afterwards, so that a program of the user's still gets all of it.
    """
    if _HARNESS in sys.modules or not (package := find_spec(_HARNESS)):
        return import_module(f"{_HARNESS}.{name}")
    sys.modules[_HARNESS] = module_from_spec(package)
    try:
        return import_module(f"{_HARNESS}.{name}")
    finally:
        del sys.modules[_HARNESS]


constants, swebench_grading = _part("constants"), _part("grading")
python_parsers = _part("log_parsers.python")
PARSERS = _part("log_parsers").PARSER_REGISTRY
START: str = constants.START_TEST_OUTPUT
END: str = constants.END_TEST_OUTPUT


def spec_for(instance_id: str, log_parser: str) -> TestSpec:
    """Return a minimal `TestSpec`, which the harness's parsers take as an argument."""
    return TestSpec(instance_id, "", [], "", "", [], [], log_parser)


def as_run(eval_script: str) -> str:
    """Return a row's script as the harness runs it, which adds the tests' exit code to the log."""
    utils = _part("utils")
    lines = utils.record_test_exit_code(utils.parse_eval_script(eval_script))
    return str(TestSpec("", "", lines, "", "", [], []).eval_script)
