"""Keeps the garbage collector out of captures, where destroying an old graph is illegal."""

import contextlib
import gc
import threading
from collections.abc import Iterator

_lock = threading.Lock()
_pauses = 0
_was_enabled = False


def is_enabled() -> bool:
    """Return whether the program has the collector on, whether or not a capture pauses it."""
    return _was_enabled if _pauses else gc.isenabled()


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
