"""Finds the tensor behind an address. torch cannot say, so the collector's lists are searched."""

import collections
import contextlib
import functools
import gc
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from graphlife.core.classes import with_subclasses
from graphlife.devices.cpu.recording import is_alias
from graphlife.devices.storages import Sighting

_ANCIENT = type(torch.ops)  # its one object is older than any tensor

_seen: dict[int, Sighting] = {}


def at(address: int) -> Sighting | None:
    """The storage that was seen to start at ``address``, if it still does."""
    seen = _seen.get(address)
    return seen if seen is not None and seen.is_current() else None


def around(address: int) -> Sighting | None:
    inside = (s for s in list(_seen.values()) if s.address <= address < s.address + s.nbytes)
    return at(address) or next((seen for seen in inside if seen.is_current()), None)


def scan_young(*generations: int) -> list[Sighting]:
    """Quick, but it misses a new storage that an old tensor has taken."""
    return _note(_select(*generations), on_host=True)


def scan_all(*, on_host: bool) -> None:
    """Takes tens of milliseconds. Storages on the CPU are looked at only if ``on_host``."""
    found = _select(None)
    if not any(type(candidate) is _ANCIENT for candidate in found):
        # Engines freeze the collector, which hides their weights. There is no way to look without
        # also freezing what is alive now.
        gc.unfreeze()
        try:
            found = _select(None)
        finally:
            gc.freeze()
    for address in [address for address, seen in list(_seen.items()) if seen.reference() is None]:
        _seen.pop(address, None)
    _note(found, on_host=on_host)


def names(storage: torch.UntypedStorage) -> list[str]:
    """The attributes, globals and keys under which the program keeps tensors of ``storage``."""
    with torch._C.DisableTorchFunction():
        pairs = _storages(_select(None))
        users = [tensor for theirs, tensor in pairs if theirs is storage and tensor is not None]
    tensors = {id(tensor): tensor for tensor in users if not is_alias(tensor)}
    found = set()
    for holder in gc.get_referrers(*tensors.values()) if tensors else ():
        with contextlib.suppress(AttributeError):  # a list, a cell or the like has no names
            fields = holder if type(holder) is dict else object.__getattribute__(holder, "__dict__")
            found |= {k for k, v in list(fields.items()) if id(v) in tensors and type(k) is str}
    return sorted(found)


def _select(*generations: int | None) -> list[Any]:
    """Tensors and storages, told by ``type``: ``isinstance`` would wake lazy modules and proxies.

    The lists hold tuples that other threads are still building, and those threads fail if they go
    on meanwhile. So the lists are made, read and dropped within one call that runs no bytecode.
    """
    classes = with_subclasses(torch.Tensor, torch.UntypedStorage)
    lists: list[list[Any]] = []
    found: list[Any] = []
    objects, again = (itertools.chain.from_iterable(lists) for _ in range(2))
    is_wanted = map({_ANCIENT, *classes}.__contains__, map(type, again))
    steps: tuple[Callable[[], object], ...] = (
        functools.partial(lists.extend, map(gc.get_objects, generations)),
        functools.partial(found.extend, itertools.compress(objects, is_wanted)),
        functools.partial(next, again, None),  # an iterator keeps its list until it has run out
        lists.clear,
    )
    collections.deque(map(operator.call, steps), maxlen=0)
    return found


def _storages(found: list[Any]) -> Iterator[tuple[torch.UntypedStorage, torch.Tensor | None]]:
    for candidate in found:
        if issubclass(type(candidate), torch.UntypedStorage):
            yield candidate, None
        elif type(candidate) is not _ANCIENT:
            with contextlib.suppress(RuntimeError):  # sparse and batched tensors have no storage
                yield torch._C.TensorBase.untyped_storage(candidate), candidate


def _note(found: list[Any], *, on_host: bool) -> list[Sighting]:
    places = ("cuda", "cpu") if on_host else ("cuda",)
    noted: dict[int, Sighting] = {}
    best: dict[int, tuple[bool, int]] = {}
    with torch._C.DisableTorchFunction():
        for storage, tensor in _storages(found):
            if storage.device.type not in places:
                continue
            try:
                seen = Sighting.of(storage, tensor)
            except RuntimeError:  # a wrapper with no memory of its own
                continue
            # An owner comes before an alias made from its address, and a whole before a slice.
            merit = seen.is_owner, 0 if tensor is None else tensor.nbytes
            if seen.nbytes and merit > best.get(seen.address, (False, -1)):
                noted[seen.address], best[seen.address] = seen, merit
    for address, seen in noted.items():
        known = at(address)
        if known is None or (seen.is_owner and known.reference() is not seen.reference()):
            _seen[address] = seen
    return list(noted.values())
