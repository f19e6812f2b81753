"""An index of GPU memory, which one outermost ``CaptureSession`` keeps from capture to capture."""

import bisect
import enum
import operator
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import torch

from graphlife.audit import tensor_index
from graphlife.core.scope import Scope
from graphlife.core.storages import StorageRef
from graphlife.devices.cuda.allocator import Block, Blocks, Pool, Segments, Usage
from graphlife.devices.cuda.memory import Allocation

_Key = TypeVar("_Key")


class Search(enum.Enum):
    """When to search the whole heap for a tensor that is not known."""

    NEVER = enum.auto()
    IF_UNSCANNED = enum.auto()
    """For new memory. Its tensor is new too, so a young scan misses it only if it has aged."""
    ALWAYS = enum.auto()
    """An old tensor may have taken it, as by ``weight.data = new``."""

    def is_due(self) -> bool:
        return self is Search.ALWAYS or (self is Search.IF_UNSCANNED and tensor_index.has_gap())


class StorageIndex:
    """Storages that own GPU memory, sorted by address and held weakly.

    Attributes:
        nbytes: Of them all, as they were seen.
    """

    def __init__(self, refs: Iterable[StorageRef] = ()) -> None:
        self._refs = sorted(refs, key=lambda seen: seen.address)
        self._starts = [seen.address for seen in self._refs]
        self._references = [seen.reference for seen in self._refs]
        self.nbytes = sum(seen.nbytes for seen in self._refs)

    def __len__(self) -> int:
        return len(self._starts)

    def add(self, seen: StorageRef) -> None:
        position = bisect.bisect(self._starts, seen.address)
        self._refs.insert(position, seen)
        self._starts.insert(position, seen.address)
        self._references.insert(position, seen.reference)
        self.nbytes += seen.nbytes

    def split(self, addresses: list[int]) -> tuple[list[StorageRef], list[int]]:
        """Return the storages in which ``addresses`` lie, and the addresses that lie in none."""
        hits: dict[int, StorageRef] = {}
        rest = []
        for address in addresses:
            seen = self._refs[n - 1] if (n := bisect.bisect(self._starts, address)) else None
            if seen is not None and address < seen.address + seen.nbytes:
                hits[n] = seen
            else:
                rest.append(address)
        return [*hits.values()], rest

    def hold(self) -> list[Any]:
        """Forget the storages that are gone, and return the rest."""
        storages = [*map(operator.call, self._references)]
        if None in storages:
            for position in reversed([n for n, each in enumerate(storages) if each is None]):
                self.nbytes -= self._refs[position].nbytes
                for column in (storages, self._refs, self._starts, self._references):
                    del column[position]
        return storages

    def is_in_place(self, held: list[Any]) -> bool:
        """Return whether the storages that `hold` has given are where they were seen."""
        try:
            return [*map(torch.UntypedStorage.data_ptr, held)] == self._starts
        except RuntimeError:  # torch will not give the address of a compiled graph's old output
            return False


class MemoryIndex:
    """Follows the allocator without asking it for its blocks at each capture.

    New tensors come from the tensor index. The allocator's totals, less those of the known tensors,
    then tell whether any other block has come or gone. Only that, or a tensor that has moved, makes
    the index start over.

    Attributes:
        unowned: The used blocks outside the capture's pool for which no tensor is known.
        padding: Words that the driver does not know, and at which no allocation can start.
        non_torch: The driver's allocations that are not torch's.
    """

    def __init__(self) -> None:
        self.unowned = Blocks.of([])
        self.padding: set[int] = set()
        self.non_torch: set[Allocation] = set()
        self._pool: Pool | None = None
        self._outside = StorageIndex()
        self._inside: dict[weakref.ref[torch.UntypedStorage], int] = {}  # with their bytes
        self._remainder: tuple[int, int] | None = None
        self._segments: tuple[object, Segments] | None = None
        self._blocks: Blocks | None = None
        self._has_begun = False
        self._searched: set[object] = set()

    @classmethod
    def of(cls, scope: Scope) -> "MemoryIndex":
        attached = scope.root.attached
        return attached.find(cls) or attached.setdefault(cls, cls())

    def begin(self, pool: Pool | None, usage: Usage) -> list[Any]:
        """Catch up as a capture into ``pool`` begins, and return the storages outside it."""
        known, held = len(self._outside), self._outside.hold()
        if len(held) < known:
            self._blocks = None
        is_valid = pool == self._pool and self._outside.is_in_place(held)
        if is_valid and self._remainder_of(usage) == self._remainder:
            return held
        self._add_outside(tensor_index.scan_young())
        if not is_valid or self._remainder_of(usage) != self._remainder:
            self._start_over(pool, usage)
        return self._outside.hold()

    def end(self, own: Segments, usage: Usage) -> list[StorageRef]:
        """Catch up as that capture ends, and return the storages that it made in ``own``."""
        young = tensor_index.scan_young()
        outputs = [seen for seen in young if seen.address in own]
        if self._pool is None:
            self._add_outside(young)
        else:
            self._add_inside(outputs)
            self._add_outside([seen for seen in young if seen.address not in own])
        if (remainder := self._remainder_of(usage)) != self._remainder:
            self._blocks = None
            # More blocks are usual: from torch 2.12, a graph has its own for the generator.
            if self._remainder is not None and remainder[0] > self._remainder[0]:
                self._remainder = remainder
        return outputs

    def segments(self, pool: Pool, usage: Usage) -> Segments:
        """Return the memory of ``pool``. Most graphs fit into what a shared one already has."""
        key = pool, usage.turnover
        if self._segments is None or self._segments[0] != key:
            self._segments, self._blocks = (key, Segments(pool)), None
        return self._segments[1]

    def split(self, addresses: list[int]) -> tuple[list[StorageRef], list[int]]:
        """Return the storages that had these addresses as the capture began, and the other ones."""
        return self._outside.split(addresses)

    def blocks(self) -> Blocks:
        """Return the allocator's blocks. Those of the capture's own pool may be out of date."""
        if self._blocks is None:
            self._blocks = Blocks()
        return self._blocks

    def add_unowned(self, blocks: list[Block]) -> None:
        """Remember blocks that a capture has made with no tensor."""
        self.unowned = Blocks.of([*self.unowned.all, *blocks])

    def find(
        self,
        wanted: Collection[_Key],
        look_up: Callable[[_Key], StorageRef | None],
        search: Search,
    ) -> dict[_Key, StorageRef]:
        """Look among the known tensors, and then, once for each key, in the whole heap."""
        found = {key: seen for key in wanted if (seen := look_up(key))}
        for scan in (
            tensor_index.follow_moves,
            tensor_index.scan_unfrozen,
            tensor_index.scan_frozen,
        ):
            missing = [key for key in wanted if key not in found and key not in self._searched]
            if not missing or not (scan is tensor_index.follow_moves or search.is_due()):
                break
            if any(seen.is_cuda and seen.is_owner for seen in scan()):
                self._remainder = None
            found.update((key, seen) for key in missing if (seen := look_up(key)))
        if search is not Search.NEVER:
            self._searched.update(key for key in wanted if key not in found)
        return found

    def find_non_torch(self, starts: dict[int, int], search: Search) -> dict[int, StorageRef]:
        """Return the tensors at addresses outside torch's blocks, given their allocations' starts.

        NCCL's addresses are in every graph, so each gets the slow look only once.
        """

        def look_up(address: int) -> StorageRef | None:
            seen = tensor_index.at(address) or tensor_index.at(starts[address])
            if seen is not None and address < seen.address + seen.nbytes:
                return seen
            return None if address in self._searched else tensor_index.around(address)

        return self.find(starts, look_up, search)

    def _start_over(self, pool: Pool | None, usage: Usage) -> None:
        search, self._has_begun = Search.NEVER if self._has_begun else Search.ALWAYS, True
        self._pool, self._blocks, self._inside = pool, Blocks(), {}
        used = [block for block in self._blocks.all if block.is_active]
        outside = [block for block in used if block.pool != pool]
        storages = self.find(outside, owner_of, search)
        self._outside = StorageIndex(storages.values())
        self.unowned = Blocks.of(block for block in outside if block not in storages)
        self._add_inside(filter(None, (owner_of(block) for block in used if block.pool == pool)))
        self._remainder = self._remainder_of(usage)

    def _add_outside(self, refs: list[StorageRef]) -> None:
        for seen in refs:
            if seen.is_owner and seen.is_cuda:
                self._outside.add(seen)
                self._blocks = None

    def _add_inside(self, refs: Iterable[StorageRef]) -> None:
        for seen in refs:
            if seen.is_owner and (storage := seen.reference()) is not None:
                self._inside[weakref.ref(storage, self._inside.pop)] = seen.nbytes

    def _remainder_of(self, usage: Usage) -> tuple[int, int]:
        """Return the count and bytes of the used blocks that no known tensor accounts for."""
        count = len(self._outside) + len(self._inside)
        nbytes = self._outside.nbytes + sum(self._inside.values())
        return usage.blocks - count, usage.requested - nbytes


def owner_of(block: Block) -> StorageRef | None:
    seen = tensor_index.at(block.address)
    return seen if seen is not None and seen.is_owner else None
