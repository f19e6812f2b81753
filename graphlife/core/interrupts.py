"""Keeps Ctrl-C from landing between taking a resource and writing it down.

The host's signal handlers still run at once. Only an exception that they raise inside a shielded
call is held, until that call ends; meanwhile `Deadline` cuts every wait short. A second one gets
through only in the user's own code, since a vote that is dropped halfway splits the decision.

Whether a call is shielded is read from the stack, not from a flag: setting a flag takes a few
instructions, and an interrupt there would skip a whole ``__exit__``.
"""

import contextlib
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

# SIGINT is relayed first and restored last, so it cannot split the bookkeeping here.
_SIGNALS = tuple(
    signal.Signals[name]
    for name in ("SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2")
)

_getsignal = importlib.import_module("_signal").getsignal  # without an enum lookup, of 3 µs each

_shield_code: set[CodeType] = set()
_users = 0
_held: tuple[BaseException, float] | None = None


class _Relay:
    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        global _held
        try:
            self.handler(number, frame)
        except BaseException as interrupt:
            if not _is_shielded(frame, None if _held is None else run_users.__code__):
                _held = None
                raise
            _held = _held or (interrupt, time.monotonic())


def run_users(function: Callable[[], object]) -> None:
    """Call code that has no deadline, so a second interrupt must be able to end it."""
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
def relaying() -> Iterator[None]:
    """Keep the relay in front of the host's handlers, which only the main thread runs."""
    global _users
    if not _on_main_thread():
        yield
        return
    for number in _SIGNALS:
        handler = _getsignal(number)
        if callable(handler) and not isinstance(handler, _Relay):
            signal.signal(number, _Relay(handler))
    _users += 1
    try:
        yield
    finally:
        _users -= 1
        if not _users and _on_main_thread():
            for number in reversed(_SIGNALS):
                if isinstance(relay := signal.getsignal(number), _Relay):
                    signal.signal(number, relay.handler)


def held_since() -> float | None:
    """When the interrupt that waits for this thread arrived, on the monotonic clock."""
    held = _held
    return held[1] if held is not None and _on_main_thread() else None


def take() -> BaseException | None:
    """The interrupt that waits for this thread. The caller must raise it."""
    global _held
    if _held is None or not _on_main_thread():
        return None
    (interrupt, _), _held = _held, None
    return interrupt


def _take_if_outermost() -> BaseException | None:
    return None if _held is None or _is_shielded(sys._getframe(1).f_back) else take()


def shielded(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Run ``function`` to its end, then raise the interrupt that came meanwhile."""

    @functools.wraps(function)
    def shield(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        try:
            with relaying():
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
        with relaying():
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
