"""Stopping a job: by Ctrl-C, by SIGTERM, or by cancelling the task that awaits it.

Each of these raises KeyboardInterrupt in the job, which then saves its work and ends.
"""

import asyncio
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_POLL_SECONDS = 0.05
_terminated = threading.Event()
# Signals reach only the main thread, so a job on another thread watches this event instead.
_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


def blocking[Result](work: Callable[[], Result]) -> Result:
    """Do work that starts event loops of its own, even where one is running, as in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        done, cancel = _on_thread(work)
        try:
            return done.result()
        except KeyboardInterrupt:
            cancel.set()
            wait([done])
            raise
    return work()


async def awaiting[Result](work: Callable[[], Result]) -> Result:
    """Do such work beside the running event loop. If cancelled, wait until it has stopped."""
    done, cancel = _on_thread(work)
    try:
        while not done.done():  # A wrapped future would raise its KeyboardInterrupt in the loop.
            await asyncio.sleep(_POLL_SECONDS)
    except asyncio.CancelledError:
        cancel.set()
        await asyncio.to_thread(wait, [done])
        raise
    return done.result()


def run_loop[Result](work: Coroutine[Any, Any, Result]) -> Result:
    """Run a coroutine as `asyncio.run` does, and cancel it if the job is stopped."""

    async def watched() -> Result:
        task = asyncio.create_task(work)
        while not (task.done() or _is_cancelled()):
            await asyncio.wait([task], timeout=_POLL_SECONDS)
        task.cancel()
        return await task

    try:
        return asyncio.run(watched() if _cancelled.get() else work)
    except asyncio.CancelledError:
        check_cancelled()
        raise


def check_cancelled() -> None:
    """Raise KeyboardInterrupt if the job runs on a thread of its own, and has been cancelled."""
    if _is_cancelled():
        raise KeyboardInterrupt


def _is_cancelled() -> bool:
    return bool((event := _cancelled.get()) and event.is_set())


def _on_thread[Result](work: Callable[[], Result]) -> tuple[Future[Result], threading.Event]:
    """Start the work, and return its future and the event that cancels it."""
    cancel, thread = threading.Event(), ThreadPoolExecutor(1)

    def run() -> Result:
        _cancelled.set(cancel)
        return work()

    done = thread.submit(run)
    thread.shutdown(wait=False)
    return done, cancel


@contextmanager
def handling_signals() -> Iterator[None]:
    """Make SIGINT and SIGTERM raise KeyboardInterrupt in this block.

    A shell starts a background job with SIGINT ignored, and asyncio would then not catch it.
    """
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
    """Put off a stop until the block ends, and give it a function that tells if one is due.

    A second Ctrl-C ends the block at once.
    """
    asked = threading.Event()

    def note(*_: object) -> None:
        asked.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    with _handled(signal.SIGINT, note):
        yield lambda: asked.is_set() or _is_cancelled()
    if asked.is_set() or _is_cancelled():
        raise KeyboardInterrupt


def exit_code() -> int:
    """Return the shell's exit code for the signal that stopped the job."""
    return 128 + (signal.SIGTERM if _terminated.is_set() else signal.SIGINT)


def _terminate(*_: object) -> None:
    """Turn the first SIGTERM into SIGINT. Schedulers repeat it, which must not cut a save short."""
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
