"""Splits a patch into its changes to single files, and recognizes the paths of tests."""

import codecs
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import pairwise

_TEST_FOLDERS = (
    "test tests testing _testing testutils test_utils test-data test_data testdata __tests__"
).split()
_TEST_FILES = (
    "test_*.py *_test.py *_tests.py test.py tests.py conftest.py runtests.py run_tests.* "
    "testing.py _testing.py pytest.py *.test.[jt]s* *.spec.[jt]s* *_test.go"
).split()
# In a diff, a line of content starts with a sign or a space, so it cannot match this header.
_START = re.compile(rb"^diff --git .*\n", re.MULTILINE)
_PLAIN_START = re.compile(rb"^--- .*\n\+\+\+ .*\n", re.MULTILINE)


@dataclass(frozen=True, eq=False)
class Change:
    """The part of a patch that changes one file."""

    text: bytes
    old: str | None  # The path before the change, or None for a new file.
    new: str | None  # The path after the change, or None for a deleted file.

    @property
    def path(self) -> str:
        """The file's path after the change, or its last path if it is deleted."""
        return self.new or self.old or ""


def split_patch(patch: bytes) -> list[Change]:
    """Split a git diff or a plain unified diff into one change for each file."""
    starts = [match.start() for match in _START.finditer(patch)]
    starts = starts or [match.start() for match in _PLAIN_START.finditer(patch)]
    return [_change(patch[start:stop]) for start, stop in pairwise([*starts, len(patch)])]


def join_patch(changes: Iterable[Change]) -> bytes:
    """Return the patch that makes these changes."""
    return b"".join(change.text for change in changes)


def without(changes: Iterable[Change], others: Iterable[Change]) -> list[Change]:
    """Return the changes that are not among `others`, compared by identity."""
    left_out = set(others)
    return [change for change in changes if change not in left_out]


def paths_of(patch: str) -> set[str]:
    """Return every path that a patch touches, with both names of a renamed file."""
    changes = split_patch(patch.encode())
    return {path for change in changes for path in (change.old, change.new) if path}


def _change(text: bytes) -> Change:
    """Parse the header of one file's diff."""
    head = re.split(rb"\n(?:@@ |GIT binary patch)", text, maxsplit=1)[0]

    def field(pattern: bytes) -> bytes:
        found = re.search(rb"^%b([^\t\r\n]*)" % pattern, head, re.MULTILINE)
        return found[1] if found else b""

    if renamed := field(b"(?:rename|copy) to "):
        return Change(text, _unquoted(field(b"(?:rename|copy) from ")), _unquoted(renamed))
    if both := field(b"diff --git "):
        path = _unquoted(both[: len(both) // 2])  # The name comes twice, and may hold spaces.
        created, deleted = bool(field(b"new file ")), bool(field(b"deleted file "))
    else:
        old, new = field(b"--- "), field(rb"\+\+\+ ")
        created, deleted = old == b"/dev/null", new == b"/dev/null"
        path = _unquoted(old if deleted else new)
    path = path.partition("/")[2]
    return Change(text, None if created else path, None if deleted else path)


def _unquoted(name: bytes) -> str:
    """Decode a path, which git quotes and escapes if it has unusual characters."""
    if name.startswith(b'"'):
        name = codecs.decode(name[1:-1], "unicode_escape").encode("latin-1")
    return name.decode(errors="replace")


def folder_of_tests(path: str) -> str | None:
    """Return the outermost folder of tests in a path, or None if there is none."""
    parts = path.split("/")
    found = (index for index, part in enumerate(parts, 1) if part.lower() in _TEST_FOLDERS)
    return next(("/".join(parts[:index]) for index in found), None)


def is_named_as_test(path: str) -> bool:
    """Return whether a file is named as a test, or as code that runs or supports tests."""
    return any(fnmatchcase(path.rpartition("/")[2], pattern) for pattern in _TEST_FILES)
