"""The parts of the official harness that we use as a library."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec

from swebench.types import TestSpec

# The package's __init__ only imports all of its modules, and with them four seconds of libraries.
if "swebench.harness" not in sys.modules and (_package := find_spec("swebench.harness")):
    sys.modules[_package.name] = module_from_spec(_package)
    vars(sys.modules["swebench"])["harness"] = sys.modules[_package.name]

constants = import_module("swebench.harness.constants")
grading = import_module("swebench.harness.grading")
python_parsers = import_module("swebench.harness.log_parsers.python")
PARSERS = import_module("swebench.harness.log_parsers").PARSER_REGISTRY
START: str = constants.START_TEST_OUTPUT
END: str = constants.END_TEST_OUTPUT


def spec_for(instance_id: str, log_parser: str) -> TestSpec:
    return TestSpec(instance_id, "", [], "", "", [], [], log_parser)


def as_run(eval_script: str) -> str:
    """A row's script as the harness runs it, which adds the tests' exit code to the log."""
    from swebench.harness.utils import parse_eval_script, record_test_exit_code

    lines = record_test_exit_code(parse_eval_script(eval_script))
    return str(TestSpec("", "", lines, "", "", [], []).eval_script)
