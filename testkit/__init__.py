"""Scaffolding that the tests and the benchmarks share. It imports neither of them, nor pytest."""

import os
from pathlib import Path

ROOT = Path(__file__).parent.parent
DEFAULT_TIER = "AUTOCOMPACT_DEFAULT_TIER"  # This variable is set while a test of that tier runs.


class Missing(Exception):
    """This machine lacks a program, a privilege or some data. A test that raises this skips."""


def needs(available: object, reason: str) -> None:
    """Raise `Missing` with the reason, unless the thing is available."""
    if not available:
        raise Missing(reason)


def system_only(what: str) -> None:
    """Fail a test of the default tier that uses something which a fresh clone does not have."""
    if os.environ.get(DEFAULT_TIER):
        raise AssertionError(f"a test that uses {what} must be marked `@pytest.mark.system`")


def shared(name: str) -> Path:
    """Return the path of a file in the outside test data, which lies beside the checkout."""
    system_only("../shared")
    path = ROOT.parent / "shared/data" / name
    needs(path.exists(), f"the outside test data ../shared/data/{name} is absent")
    return path
