"""Keeps the garbage collector out of captures, where destroying an old graph is illegal."""

import contextlib
import gc
import threading
from collections.abc import Iterator
from gc import collect  # by name, since vLLM replaces the module's attribute while it captures

_YOUNG_COLLECTIONS_AHEAD = 3

_lock = threading.Lock()
_pauses = 0
_was_enabled = False


def is_enabled() -> bool:
    """Return whether the program has the collector on, whether or not a capture pauses it."""
    return _was_enabled if _pauses else gc.isenabled()


def collect_if_nearly_due() -> None:
    """Collect generation 1 now if Python soon would. Call it right after a capture.

    A little later, it would age the next graph's new tensors before the audit has seen them, and
    the audit would have to search the whole heap.
    """
    young, middle, _ = gc.get_threshold()
    if gc.isenabled() and young and gc.get_count()[1] > max(0, middle - _YOUNG_COLLECTIONS_AHEAD):
        collect(1)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Disable the collector. All threads share it, so the last pause to end restores it."""
    global _pauses, _was_enabled
    with _lock:
        if not _pauses:
            _was_enabled = gc.isenabled()
            gc.disable()
        _pauses += 1
    try:
        yield
    finally:
        with _lock:
            _pauses -= 1
            if not _pauses and _was_enabled:
                gc.enable()
