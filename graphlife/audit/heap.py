"""Lists the collector's objects, frozen ones too, and leaves frozen just those that were.

Objects are told by ``type``, since ``isinstance`` would wake lazy modules and proxies. A listing
holds tuples that other threads are still building, and those threads fail if they go on meanwhile.
So it is made, read and dropped within one call that runs no bytecode.
"""

import collections
import ctypes
import functools
import gc
import itertools
import operator
from collections.abc import Callable, Iterator
from gc import collect, freeze, unfreeze  # by name, as an engine's capture replaces the module's
from typing import Any

import torch

from graphlife.core import collector
from graphlife.core.classes import with_subclasses

Step = Callable[[], Any]

ANCIENT: object = torch.ops
"""An object that is older than any tensor. Unless it is frozen, no tensor is."""

_UNTRACK, _TRACK = (
    ctypes.PYFUNCTYPE(None, ctypes.py_object)((name, ctypes.pythonapi))
    for name in ("PyObject_GC_UnTrack", "PyObject_GC_Track")
)
_exhaust: Callable[[Iterator[Any]], object] = functools.partial(collections.deque, maxlen=0)


def run_at_once(*steps: Step) -> Any:
    """Run C functions with no bytecode between them, and return what the last one returns."""
    *_, last = map(operator.call, steps)
    return last


def instances_of(*classes: type) -> list[Any]:
    """Return every instance of these classes. That takes a tenth of a second in an engine."""
    found = search(type(ANCIENT), *classes)
    younger = [each for each in found if each is not ANCIENT]
    return younger if len(younger) < len(found) else search(*classes, frozen_too=True)


def search(*classes: type, frozen_too: bool = False) -> list[Any]:
    """Return the instances of these classes, by default without those that are frozen."""
    wanted, everything, found = set(with_subclasses(*classes)), list[Any](), list[Any]()
    is_wanted = map(wanted.__contains__, map(type, everything))
    steps = (
        functools.partial(everything.extend, _listing()),
        functools.partial(found.extend, itertools.compress(everything, is_wanted)),
        everything.clear,
    )
    with collector.paused():
        run_at_once(*(_while_unfrozen(*steps) if frozen_too else steps))
    return found


def _while_unfrozen(*steps: Step) -> tuple[Step, ...]:
    """Surround ``steps`` with those that unfreeze the heap, and that freeze it again.

    ``gc.freeze()`` takes all tracked objects, so those that were not frozen are untracked for that
    moment. They come back in generation 0, and a collection that frees none of them ages them.
    """
    unfrozen: list[Any] = []
    untracked = itertools.filterfalse(gc.is_tracked, unfrozen)  # tracking one twice is fatal
    return (
        functools.partial(unfrozen.extend, _listing()),
        unfreeze,
        *steps,
        functools.partial(_exhaust, map(_UNTRACK, map(ctypes.py_object, unfrozen))),
        freeze,
        functools.partial(_exhaust, map(_TRACK, map(ctypes.py_object, untracked))),
        functools.partial(collect, 0),
        unfrozen.clear,
    )


def _listing() -> Iterator[Any]:
    """Return an iterator that lists the tracked objects once it is read."""
    return itertools.chain.from_iterable(map(gc.get_objects, [None]))
