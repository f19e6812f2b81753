"""The states in which programs keep Python's garbage collector while they capture."""

import contextlib
import gc

COLLECTORS = ("on", "off", "frozen", "frozen and off")
"""SGLang freezes it, and vLLM also turns it off."""


@contextlib.contextmanager
def collector(state):
    gc.unfreeze()
    if "frozen" in state:
        gc.freeze()
    if "off" in state:
        gc.disable()
    try:
        yield
    finally:
        gc.unfreeze()
        gc.enable()
