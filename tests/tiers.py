"""A pytest plugin that puts each test in one tier, and keeps the default tier light.

A test is in the slow suite if it is marked `slow`. Otherwise it is in the system tier if it is
marked `system`, and in the default tier if it is not. launch/test.sh selects by these marks.
"""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from testkit import DEFAULT_TIER, Missing

_TESTS = Path(__file__).parent
# A test that uses one of these fixtures, directly or through another, is a system test.
_SYSTEM_FIXTURES = {"daemon", "browser", "smollm", "replayed", "hub"}
# All tests in these files are system tests. Each takes both cores, and Ray also takes 11 GB.
_WHOLE_MACHINE = ("cluster/test_ray.py", "cluster/on_*.py", "jobs/test_quickstart.py")
# The `test` extra installs none of these packages.
_SYSTEM_PACKAGES = {"ray", "vllm", "verl", "playwright", "sentence_transformers", "llmlingua"}
# Apptainer starts slowly and shares most of its code with bubblewrap, so its other tests are slow.
_APPTAINER_IN_CI = ("test_contract", "test_sandbox", "test_reaping")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Add the marks that follow from a test's fixtures and its file."""
    for item in items:
        whole_machine = any(map(item.path.match, _WHOLE_MACHINE))
        if whole_machine or _SYSTEM_FIXTURES.intersection(item.fixturenames) or _needs_image(item):
            item.add_marker(pytest.mark.system)
        # The sandboxes' system tests count this machine's processes and measure CPU shares.
        if whole_machine or (item.path.parent == _TESTS / "sandbox" and not _is_default(item)):
            item.add_marker(pytest.mark.serial)
        if "apptainer" in item.name and item.path.stem not in _APPTAINER_IN_CI:
            item.add_marker(pytest.mark.slow)


def _needs_image(item):
    """Tell whether the `backend` fixture will ask for the Docker daemon in this test."""
    name = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    if name == "bubblewrap":
        return not item.get_closest_marker("no_image")
    return name in ("docker", "apptainer")


def _is_default(item):
    return not (item.get_closest_marker("system") or item.get_closest_marker("slow"))


@contextmanager
def _within_tier(item):
    """Skip a test that misses something, and fail a default test that needs the system tier."""
    if default := _is_default(item):
        os.environ[DEFAULT_TIER] = "1"
    unused = _SYSTEM_PACKAGES - sys.modules.keys()
    try:
        yield
    except Missing as missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(missing))
    finally:
        os.environ.pop(DEFAULT_TIER, None)
    if default and (used := sorted(filter(sys.modules.get, unused))):
        pytest.fail(f"a test that imports {used[0]} must be marked `@pytest.mark.system`")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    with _within_tier(item):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with _within_tier(item):
        return (yield)
