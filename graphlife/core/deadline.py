"""Timeouts, also for calls that take none of their own."""

import concurrent.futures
import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from graphlife.core import interrupts
from graphlife.core.errors import UsageError

_T = TypeVar("_T")

DEFAULT_TIMEOUT = 120.0
GRACE = 1.0
"""The timeout, in seconds, after Ctrl-C or for a rank that has already timed out once."""

THREAD_NAME = "graphlife-wait"
LONGEST_TIMEOUT = 7 * 24 * 3600
_POLL_INTERVAL = 0.1
_SHORTEST_SLEEP = 5e-5  # Linux wakes a thread up to this much late


def checked_timeout(timeout: float, whose: str) -> float:
    is_number = isinstance(timeout, int | float) and not isinstance(timeout, bool)
    if not is_number or not 0 < timeout <= LONGEST_TIMEOUT:
        raise UsageError(
            f"the timeout of {whose} is {timeout!r}. Pass seconds, above 0 and up to a week."
        )
    return float(timeout)


def in_background(job: Callable[[], _T]) -> Future[_T]:
    """Run ``job`` on a daemon thread. An executor would join a hung one at interpreter exit."""
    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(job())
        except BaseException as error:  # noqa: BLE001 - whoever reads the future gets it
            future.set_exception(error)

    try:
        threading.Thread(target=run, name=THREAD_NAME, daemon=True).start()
    except RuntimeError:
        if threading.main_thread().is_alive() or not _start_at_exit(run):
            raise
    return future


def _start_at_exit(run: Callable[[], None]) -> bool:
    """Start a thread through libc, since Python 3.12 starts none in an ``atexit`` handler."""
    start = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: run())
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(start))  # the thread may outlive every module
    return not ctypes.CDLL(None).pthread_create(ctypes.byref(ctypes.c_ulong()), None, start, None)


class Deadline:
    """A point in time that several waits share. Ctrl-C brings it forward."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._start = time.monotonic()

    @property
    def remaining(self) -> float:
        end = self._start + self.seconds
        if (interrupted := interrupts.deferred_since()) is not None:
            end = min(end, max(interrupted, self._start) + GRACE)
        return max(0.0, end - time.monotonic())

    def poll(self, is_ready: Callable[[], bool]) -> bool:
        """Return whether ``is_ready`` came true in time. Polling slows down as the wait grows."""
        began = time.monotonic()
        while not is_ready():
            if not (remaining := self.remaining):
                return False
            if (pause := (time.monotonic() - began) / 8) > _SHORTEST_SLEEP:
                time.sleep(min(pause, _POLL_INTERVAL / 4, remaining))
        return True

    def wait(self, future: Future[Any], give_up: Callable[[], bool] = lambda: False) -> bool:
        """Return whether ``future`` finished in time. ``give_up`` is polled ten times a second."""
        while not concurrent.futures.wait([future], min(_POLL_INTERVAL, self.remaining)).done:
            if not self.remaining or give_up():
                return False
        return True
