"""The buffers that a graph can point at, and how the audit tells that one has gone."""

import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol, TypeVar

import attrs
import torch

from graphlife import _torch_compat
from graphlife.audit import names
from graphlife.core import keepalive
from graphlife.core.findings import FindingKind
from graphlife.core.keepalive import RetainedStorage
from graphlife.core.storages import StorageRef, address_of
from graphlife.devices.cpu.graph import count_aliases

_T = TypeVar("_T")


class CheckCache:
    """Caches costly questions, such as the allocator's blocks, for one examination."""

    def __init__(self, descriptions: dict["BufferRef", str] | None = None) -> None:
        self._answers: dict[Callable[[], Any], Any] = {}
        self._descriptions = descriptions or {}

    def once(self, question: Callable[[], _T]) -> _T:
        if question not in self._answers:
            self._answers[question] = question()
        answer: _T = self._answers[question]
        return answer

    def describe(self, buffer: "BufferRef") -> str:
        if buffer not in self._descriptions:
            self._descriptions[buffer] = buffer.describe(self)
        return self._descriptions[buffer]


class BufferRef(Hashable, Protocol):
    @property
    def address(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def fault(self, now: CheckCache) -> FindingKind | None: ...

    def is_stale(self, now: CheckCache) -> bool:
        """Return whether a replay could go wrong. This is cheaper than `fault`."""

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
        return self.displacement() or ("orphaned" if self._is_only_ours() else None)

    def is_stale(self, now: CheckCache) -> bool:
        return self.displacement() is not None

    def displacement(self) -> FindingKind | None:
        return _displacement(self.kept.storage, self.kept.seen)

    def describe(self, now: CheckCache) -> str:
        info, storage = self.kept.entry.info, self.kept.storage
        if info.kind == keepalive.WORKSPACE:
            return f"workspace {info.name!r}"
        if storage is None or not self.displacement():
            return info.name
        return names.prefixed(now.once(names.Names).of(storage), info.name)

    def _is_only_ours(self) -> bool:
        kept = self.kept
        if kept.storage is None or not kept.seen.is_owner:
            return False
        tensors = _torch_compat.count_tensors(kept.storage)
        if tensors and (kept.seen.is_cuda or tensors > count_aliases(kept.storage)):
            return False
        # The Python object is referred to by this call, by torch while a tensor uses it, by each
        # scope, and by whoever else wants it: a workspace, or code that keeps a bare storage.
        # It is read from an attribute, since Python 3.14 counts no reference for a local's use.
        scopes = sum(each.storage is not None for each in keepalive.retainers_of(kept.storage))
        return sys.getrefcount(kept.storage) <= 1 + bool(tensors) + scopes


@attrs.frozen(eq=False)
class Output:
    """A storage that the capture made. If it is resized, the graph writes where nobody reads."""

    seen: StorageRef

    @property
    def address(self) -> int:
        return self.seen.address

    @property
    def nbytes(self) -> int:
        return self.seen.nbytes

    def fault(self, now: CheckCache) -> FindingKind | None:
        return _displacement(self.seen.reference(), self.seen)

    def is_stale(self, now: CheckCache) -> bool:
        return self.fault(now) is not None

    def describe(self, now: CheckCache) -> str:
        return f"its output {self.seen}"


def _displacement(storage: torch.UntypedStorage | None, seen: StorageRef) -> FindingKind | None:
    """Return whether a live storage was freed or moved by a resize."""
    if storage is None or (address := address_of(storage)) is None:
        return None
    if not (nbytes := storage.nbytes()):
        return "freed"
    return None if address == seen.address and nbytes >= seen.nbytes else "moved"
