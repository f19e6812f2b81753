"""The buffers that a graph can point at, and how the audit tells that one has gone."""

import collections
import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol, TypeVar

import attrs

from graphlife import _torch_compat
from graphlife.audit import tensor_index
from graphlife.core import keepalive
from graphlife.core.findings import FindingKind
from graphlife.core.keepalive import RetainedStorage
from graphlife.core.storages import StorageRef, address_of
from graphlife.devices.cpu.graph import count_aliases

_T = TypeVar("_T")

_MOST_NAME_SEARCHES = 3  # each search for a buffer's name walks the whole heap


class CheckCache:
    """Caches costly questions, such as the allocator's blocks, for one examination."""

    def __init__(self, *, is_brief: bool = False) -> None:
        self.searches_left = 0 if is_brief else _MOST_NAME_SEARCHES
        self._answers: dict[Callable[[], Any], Any] = {}

    def once(self, question: Callable[[], _T]) -> _T:
        if question not in self._answers:
            self._answers[question] = question()
        answer: _T = self._answers[question]
        return answer


class BufferRef(Hashable, Protocol):
    @property
    def address(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def fault(self, now: CheckCache) -> FindingKind | None: ...

    def describe(self, now: CheckCache) -> str: ...


def _no_source(buffer: BufferRef) -> tuple[str, bool]:
    raise KeyError(buffer)


@attrs.define
class TraceResult:
    """What a device has learnt from one capture.

    Attributes:
        source_of: Names a kernel that points at one of ``uses``, and says whether that is certain.
        unattributed: Memory that the graph points at, and that has no tensor to retain.
        is_pooled: Whether a graph's pool would keep an address valid if graphlife did not.
        outputs: Storages made in the capture and alive at its end.
        pools: Where the capture allocated.
        borrowed: Other graphs' pools that it points into.
        gaps: What could not be read.
    """

    nodes: int = 0
    uses: set[BufferRef] = attrs.Factory(set)
    source_of: Callable[[BufferRef], tuple[str, bool]] = attrs.field(default=_no_source)
    unattributed: list[str] = attrs.Factory(list)
    is_pooled: Callable[[int], bool] = attrs.field(default=lambda address: False)
    outputs: list[StorageRef] = attrs.Factory(list)
    pools: set[Any] = attrs.Factory(set)
    borrowed: set[Any] = attrs.Factory(set)
    gaps: set[str] = attrs.Factory(set)


class Retained(NamedTuple):
    """A storage that we keep alive."""

    kept: RetainedStorage

    @property
    def address(self) -> int:
        return self.kept.seen.address

    @property
    def nbytes(self) -> int:
        return self.kept.seen.nbytes

    def fault(self, now: CheckCache) -> FindingKind | None:
        return self.displacement() or ("orphaned" if self._is_only_ours(now) else None)

    def displacement(self) -> FindingKind | None:
        """Return whether the storage was freed or moved by a resize. It is safe in a finaliser."""
        storage, seen = self.kept.storage, self.kept.seen
        if storage is None or address_of(storage) is None:
            return None
        if not storage.nbytes():
            return "freed"
        is_in_place = storage.data_ptr() == seen.address and storage.nbytes() >= seen.nbytes
        return None if is_in_place else "moved"

    def describe(self, now: CheckCache) -> str:
        info, storage = self.kept.entry.info, self.kept.storage
        if info.kind == keepalive.WORKSPACE:
            return f"workspace {info.name!r}"
        if storage is not None and now.searches_left and self.displacement():
            now.searches_left -= 1
            if names := tensor_index.names(storage):
                return f"{' or '.join(map(repr, names))}, {info.name}"
        return info.name

    def _is_only_ours(self, now: CheckCache) -> bool:
        kept = self.kept
        if kept.storage is None or not kept.seen.is_owner:
            return False
        handle, tensors = id(kept.storage), _torch_compat.count_tensors(kept.storage)
        if tensors and (kept.seen.is_cuda or tensors > now.once(count_aliases)[handle]):
            return False
        # The Python object is referred to by this call, by torch while a tensor uses it, by each
        # scope, and by whoever else wants it: a workspace, or code that keeps a bare storage.
        # It is read from an attribute, since Python 3.14 counts no reference for a local's use.
        ours = 1 + bool(tensors) + now.once(_count_retainers)[handle]
        return sys.getrefcount(kept.storage) <= ours


def _count_retainers() -> collections.Counter[int]:
    storages = keepalive.retained_storages()
    retained = (each.storage for each in storages if each.entry.info.kind == keepalive.RETAINED)
    return collections.Counter(id(storage) for storage in retained if storage is not None)
