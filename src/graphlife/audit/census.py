"""Finds the tensor behind an address. torch cannot say, so the collector's lists are searched."""

import contextlib
import gc
import itertools
from collections.abc import Iterator
from typing import Any

import torch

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
    return next((seen for seen in inside if seen.is_current()), None)


def scan_young(*generations: int) -> list[Sighting]:
    """Quick, but it misses a new storage that an old tensor has taken."""
    found = [one for generation in generations for one in _select(gc.get_objects(generation))]
    return _note(found, on_host=True)


def scan_all(*, on_host: bool) -> None:
    """Takes tens of milliseconds. Storages on the CPU are looked at only if ``on_host``."""
    found = _select(gc.get_objects())
    if not any(type(candidate) is _ANCIENT for candidate in found):
        # Engines freeze the collector, which hides their weights. There is no way to look without
        # also freezing what is alive now.
        gc.unfreeze()
        try:
            found = _select(gc.get_objects())
        finally:
            gc.freeze()
    for address in [address for address, seen in list(_seen.items()) if seen.reference() is None]:
        _seen.pop(address, None)
    _note(found, on_host=on_host)


def names(storage: torch.UntypedStorage) -> list[str]:
    """The attributes, globals and keys under which the program keeps tensors of ``storage``."""
    with torch._C.DisableTorchFunction():
        pairs = _storages(_select(gc.get_objects()))
        users = [tensor for theirs, tensor in pairs if theirs is storage and tensor is not None]
    tensors = {id(tensor): tensor for tensor in users if not is_alias(tensor)}
    found = set()
    for holder in gc.get_referrers(*tensors.values()) if tensors else ():
        with contextlib.suppress(AttributeError):  # a list, a cell or the like has no names
            fields = holder if type(holder) is dict else object.__getattribute__(holder, "__dict__")
            found |= {k for k, v in list(fields.items()) if id(v) in tensors and type(k) is str}
    return sorted(found)


def _select(objects: list[Any]) -> list[Any]:
    """By ``type``, since ``isinstance`` would wake every lazy module and proxy."""
    classes: list[type] = [torch.Tensor, torch.UntypedStorage]
    for known in classes:
        classes += known.__subclasses__()
    wanted = {_ANCIENT, *classes}
    return list(itertools.compress(objects, map(wanted.__contains__, map(type, objects))))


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
