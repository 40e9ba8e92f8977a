"""Chooses the changed files that a patch leaves out, so that logs cannot crowd out a fix."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

IGNORED_BYTES = 256 << 10
_NEW_BYTES = 8 << 20
_OLD_BYTES = 12 << 20
_HEADER_BYTES = 256  # A file takes about this much of a patch even if it is empty.


@dataclass(frozen=True)
class Changed:
    """A file that differs from the task's start."""

    path: bytes
    size: int  # The larger of its present size and its size at the start.
    is_new: bool
    is_ignored: bool  # The repository does not track it, and its rules ignore it.


def bulk(files: Sequence[Changed], also_old: bool) -> list[bytes]:
    """Return the paths to leave out. The task's own files are among them only with `also_old`."""
    ignored = [file for file in files if file.is_ignored]
    new = [file for file in files if file.is_new and not file.is_ignored]
    old = [file for file in files if also_old and not (file.is_new or file.is_ignored)]
    return [*_over(ignored, IGNORED_BYTES), *_over(new, _NEW_BYTES), *_over(old, _OLD_BYTES)]


def _over(files: Sequence[Changed], room: int) -> list[bytes]:
    """Return the files that do not fit in `room` bytes.

    Room goes first to the folders that grew least, and within a folder to its smallest files.
    """
    folders = Counter[bytes]()
    for file in files:
        if file.size <= room:
            folders[posixpath.dirname(file.path)] += file.size + _HEADER_BYTES
    left_out = []
    for file in sorted(files, key=lambda f: (folders[posixpath.dirname(f.path)], f.size, f.path)):
        if file.size + _HEADER_BYTES <= room:
            room -= file.size + _HEADER_BYTES
        else:
            left_out.append(file.path)
    return left_out[::-1]
