"""Ctrl-C and SIGTERM. Both raise KeyboardInterrupt, on which a job saves its work and ends."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_terminated = threading.Event()


@contextmanager
def handling_signals() -> Iterator[None]:
    """A shell starts a background job with SIGINT ignored, and asyncio would then not catch it."""
    _terminated.clear()
    with _handled(signal.SIGINT, signal.default_int_handler), _handled(signal.SIGTERM, _terminate):
        yield


@contextmanager
def keeping_sigterm() -> Iterator[None]:
    """Take SIGTERM back from a library that claims it in this block."""
    with _handled(signal.SIGTERM, signal.getsignal(signal.SIGTERM)):
        yield


@contextmanager
def putting_off_stops() -> Iterator[Callable[[], bool]]:
    """Put off a stop until the block ends, and let it ask for one. A second Ctrl-C ends it."""
    asked = threading.Event()

    def note(*_: object) -> None:
        asked.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    with _handled(signal.SIGINT, note):
        yield asked.is_set
    if asked.is_set():
        raise KeyboardInterrupt


def exit_code() -> int:
    return 128 + (signal.SIGTERM if _terminated.is_set() else signal.SIGINT)


def _terminate(*_: object) -> None:
    """Schedulers and wrappers repeat the signal, which must not cut the saving short."""
    if not _terminated.is_set():
        _terminated.set()
        signal.raise_signal(signal.SIGINT)


@contextmanager
def _handled(number: int, handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread() or handler is None:
        yield
        return
    former = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL if former is None else former)
