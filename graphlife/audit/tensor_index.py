"""Finds the tensor behind an address. torch cannot say, so the collector's lists are searched.

New objects are in the collector's generation 0, which `scan_young` reads and keeps short. So a
capture pays for the objects made since the last one, and not for the size of the heap.
"""

import functools
import gc
import itertools
import operator
from collections.abc import Iterator
from gc import collect  # by name, since vLLM replaces the module's attribute while it captures
from typing import Any

import torch

from graphlife import _torch_compat
from graphlife.audit import heap
from graphlife.audit.heap import ANCIENT
from graphlife.core import collector
from graphlife.core.classes import with_subclasses
from graphlife.core.storages import StorageRef, address_of

_MOST_YOUNG = {False: 200, True: 2500}
"""How long generation 0 may get, by whether the collector is on. Its own limit is 700 to 2,000."""


class _Marker:
    """Ages with the objects that are made after it, and so tells which generation has them."""


_NOT_REACHED = _Marker()
_MARKERS = (_Marker, type(ANCIENT))
_WANTED = (*_MARKERS, torch.Tensor, torch.UntypedStorage)

_META = torch.device("meta")

_seen: dict[int, StorageRef] = {}
_is_frozen = False
_last_scan = _Marker()
_gap: object | None = ANCIENT
"""The marker from which on some objects have aged without being scanned."""


def at(address: int) -> StorageRef | None:
    """Return the storage that was seen to start at ``address``, if it still does."""
    seen = _seen.get(address)
    return seen if seen is not None and seen.is_current() else None


def around(address: int) -> StorageRef | None:
    inside = (s for s in list(_seen.values()) if s.address <= address < s.address + s.nbytes)
    return at(address) or next((seen for seen in inside if seen.is_current()), None)


def has_gap() -> bool:
    """Return whether some tensors may never have been scanned."""
    return _gap is not None


def scan_young() -> list[StorageRef]:
    """Return the storages that are new since the last scan, unless only old tensors have them."""
    global _last_scan, _gap
    is_long = gc.get_count()[0] > _MOST_YOUNG[collector.is_enabled()]
    previous = _last_scan
    found, markers, _last_scan = _select(0, since=previous, promote=is_long)
    if _NOT_REACHED in markers:  # the collector has run, or the program has frozen it
        older, markers, _ = _select(1, since=previous)
        found += older
        if _NOT_REACHED in markers and _gap is None:
            _gap = previous
    return _note(found)


def scan_unfrozen() -> list[StorageRef]:
    """Scan all but frozen objects. That takes tens of milliseconds, unless most are frozen."""
    global _gap, _is_frozen
    found, markers = _split(heap.search(*_WANTED))
    _is_frozen = ANCIENT not in markers
    if not _is_frozen or _gap in markers:
        _gap = None
    return _note(found)


def scan_frozen() -> list[StorageRef]:
    """After `scan_unfrozen`, scan what ``gc.freeze()`` hides, such as an engine's weights."""
    global _last_scan, _gap
    if not _is_frozen:
        return []
    found, _ = _split(heap.search(*_WANTED, frozen_too=True))
    _last_scan, _gap = _Marker(), None
    return _note(found)


def follow_moves() -> list[StorageRef]:
    """Return the known storages that have been resized, as they are now. Forget the dead."""
    outdated = [seen for seen in list(_seen.values()) if not seen.is_current()]
    for seen in outdated:
        _seen.pop(seen.address, None)
    storages = (seen.reference() for seen in outdated)
    return _note([storage for storage in storages if storage is not None])


def _select(
    generation: int, *, since: _Marker, promote: bool = False
) -> tuple[list[Any], list[object], _Marker]:
    """Return a generation's tensors and storages, its markers, and a marker for what comes next.

    Like `heap.search`, it runs no bytecode while it holds the generation's list.

    Args:
        since: Read only what came after it. If it is not there, `_NOT_REACHED` is a marker too.
        promote: Move generation 0 into generation 1. A collection does that, and frees nothing,
            since the list refers to all that it looks at.
    """
    wanted = set(with_subclasses(*_WANTED))
    lists: list[list[Any]] = []
    found: list[Any] = []

    def newest_first() -> Iterator[Any]:
        objects = itertools.chain(
            itertools.chain.from_iterable(map(reversed, lists)), [_NOT_REACHED]
        )
        return itertools.takewhile(functools.partial(operator.is_not, since), objects)

    is_wanted = map(wanted.__contains__, map(type, newest_first()))
    marker = heap.run_at_once(
        functools.partial(lists.extend, map(gc.get_objects, [generation])),
        functools.partial(found.extend, itertools.compress(newest_first(), is_wanted)),
        functools.partial(collect, 0) if promote else tuple,
        functools.partial(list, map(list.clear, lists)),
        _Marker,
    )
    return *_split(found), marker


def _split(found: list[Any]) -> tuple[list[Any], list[object]]:
    """Return the tensors and storages, and the markers."""
    markers = [each for each in found if type(each) in _MARKERS]
    return [each for each in found if type(each) not in _MARKERS], markers


def _storages(found: list[Any]) -> Iterator[tuple[torch.UntypedStorage, torch.Tensor | None]]:
    for candidate in found:
        if issubclass(type(candidate), torch.UntypedStorage):
            yield candidate, None
        else:
            try:
                yield _torch_compat.storage_of(candidate), candidate
            except RuntimeError:  # sparse and batched tensors have no storage
                continue


def _note(found: list[Any]) -> list[StorageRef]:
    """Remember these tensors' storages, and return those that were not known."""
    new: dict[int, list[tuple[torch.UntypedStorage, torch.Tensor | None]]] = {}
    with _torch_compat.without_torch_function():
        for storage, tensor in _storages(found):
            if storage.device == _META or not (address := address_of(storage)):
                continue
            known = at(address) if address in _seen else None
            if known is not None and (known.reference() is storage or not storage.resizable()):
                continue
            if storage.nbytes():
                new.setdefault(address, []).append((storage, tensor))
        best = (max(alike, key=_merit) if alike[1:] else alike[0] for alike in new.values())
        refs = [StorageRef.of(s, None if t is None or t.is_nested else t) for s, t in best]
    _seen.update(zip(new, refs, strict=True))
    return refs


def _merit(candidate: tuple[torch.UntypedStorage, torch.Tensor | None]) -> tuple[bool, int]:
    """An owner comes before an alias made from its address, and a whole before a slice."""
    storage, tensor = candidate
    return storage.resizable(), 0 if tensor is None else tensor.numel() * tensor.itemsize
