"""Defers Ctrl-C, so that it cannot land between taking a resource and recording it in the ledger.

The program's signal handlers still run at once. Only an exception that they raise inside a shielded
call is deferred, until that call ends; meanwhile `Deadline` cuts every wait short. A second one is
raised at once only in the user's own code, since ranks could disagree after half a vote.

Whether a call is shielded is read from the stack, not from a flag: setting a flag takes a few
instructions, and an interrupt there would skip a whole ``__exit__``.
"""

import contextlib
import ctypes
import functools
import importlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any, ParamSpec, TypeVar, cast

_P = ParamSpec("_P")
_R = TypeVar("_R")

# SIGINT is wrapped first and restored last, so it cannot interrupt the bookkeeping here.
_SIGNALS = tuple(
    signal.Signals[name]
    for name in ("SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2")
)

_signal = importlib.import_module("_signal")  # skips an enum lookup of 3 µs
_sigaction = ctypes.PyDLL(None).sigaction
_Action = ctypes.c_uint64 * 32  # room for a ``struct sigaction``, which is never looked into

_shield_code: set[CodeType] = set()
_users = 0
_pending: tuple[BaseException, float] | None = None


class _HandlerWrapper:
    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __eq__(self, other: object) -> bool:
        """Equal the handler, for a program that asks ``getsignal`` whether its own is set."""
        return self.handler == other

    def __hash__(self) -> int:
        return hash(self.handler)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        global _pending
        try:
            self.handler(number, frame)
        except BaseException as interrupt:
            if not _is_shielded(frame, None if _pending is None else run_user_code.__code__):
                _pending = None
                raise
            _pending = _pending or (interrupt, time.monotonic())


def _set_handler(number: int, handler: Callable[[int, FrameType | None], object]) -> None:
    """Change the Python function that handles a signal, and nothing that the kernel knows.

    ``signal.signal`` also replaces a native handler, such as faulthandler's, and ``SA_RESTART``.
    """
    _sigaction(number, None, action := _Action())
    try:
        _signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)


def run_user_code(function: Callable[[], object]) -> None:
    """Call code that has no timeout. This frame lets a second interrupt through, to end it."""
    function()


def _is_shielded(frame: FrameType | None, unless_within: CodeType | None = None) -> bool:
    while frame is not None and frame.f_code is not unless_within:
        if frame.f_code in _shield_code:
            return True
        frame = frame.f_back
    return False


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def wrapping_handlers() -> Iterator[None]:
    """Wrap the program's signal handlers. Only the main thread runs them, so others skip this."""
    global _users
    if not _on_main_thread():
        yield
        return
    for number in _SIGNALS:
        handler = _signal.getsignal(number)
        if callable(handler) and not isinstance(handler, _HandlerWrapper):
            _set_handler(number, _HandlerWrapper(handler))
    _users += 1
    try:
        yield
    finally:
        _users -= 1
        if not _users and _on_main_thread():
            for number in reversed(_SIGNALS):
                if isinstance(wrapper := _signal.getsignal(number), _HandlerWrapper):
                    _set_handler(number, wrapper.handler)


def deferred_since() -> float | None:
    """Return when this thread's deferred interrupt arrived, on the monotonic clock, or None."""
    pending = _pending
    return pending[1] if pending is not None and _on_main_thread() else None


def take() -> BaseException | None:
    """Remove and return this thread's deferred interrupt, if any. The caller must raise it."""
    global _pending
    if _pending is None or not _on_main_thread():
        return None
    (interrupt, _), _pending = _pending, None
    return interrupt


def _take_if_outermost() -> BaseException | None:
    return None if _pending is None or _is_shielded(sys._getframe(1).f_back) else take()


def shielded(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Run ``function`` to its end, then raise the interrupt that came meanwhile."""

    @functools.wraps(function)
    def shield(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            with wrapping_handlers():
                return function(*args, **kwargs)
        finally:
            if (interrupt := _take_if_outermost()) is not None:
                raise interrupt

    _shield_code.add(cast(FunctionType, shield).__code__)
    return shield


def shielded_enter(enter: Callable[[Any], _R]) -> Callable[[Any], _R]:
    """Shield an ``__enter__``. Python skips ``__exit__`` when it raises, so that is called here."""

    @functools.wraps(enter)
    def shield(manager: Any) -> _R:
        with wrapping_handlers():
            try:
                entered = enter(manager)
            except BaseException as error:
                if (interrupt := _take_if_outermost()) is not None:
                    raise interrupt from error
                raise
            if (interrupt := _take_if_outermost()) is not None:
                manager.__exit__(type(interrupt), interrupt, None)
                raise interrupt
            return entered

    _shield_code.add(cast(FunctionType, shield).__code__)
    return shield
