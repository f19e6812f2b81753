"""Finds the memory of a graph that a memory saver can unmap, and checks whether it is mapped."""

import collections
from collections.abc import Iterable
from typing import Self

import attrs

from graphlife.audit import references
from graphlife.audit.buffers import BufferRef, CheckCache
from graphlife.core.errors import StaleGraph
from graphlife.core.graph import GraphRecord
from graphlife.core.scope import Scope
from graphlife.devices.cuda import pages
from graphlife.devices.cuda.allocator import Block, Blocks
from graphlife.devices.cuda.memory import Allocation, allocations
from graphlife.devices.cuda.pages import MemoryKind
from graphlife.nccl import registrations
from graphlife.nccl.groups import GroupUse


class PageMap:
    """A snapshot of torch's blocks, and a cache of what the driver has mapped at each address."""

    def __init__(self) -> None:
        self.blocks = Blocks()
        self._pools: dict[object, list[Block]] = collections.defaultdict(list)
        for block in self.blocks.all:
            self._pools[block.pool].append(block)
        self._allocations: dict[int, Allocation | None] = {}
        self._kinds: dict[int, MemoryKind] = {}

    def allocation(self, address: int) -> Allocation | None:
        if address not in self._allocations:
            self._allocations[address] = allocations([address]).get(address)
        return self._allocations[address]

    def kind(self, address: int) -> MemoryKind:
        """Classify an address. One that torch holds and the driver does not know is paused now."""
        if address not in self._kinds:
            block = self.blocks.at(address)
            if block is not None and block.is_expandable:
                self._kinds[address] = MemoryKind.FIXED
            elif block is not None and self.allocation(address) is None:
                self._kinds[address] = MemoryKind.PAUSABLE
            else:
                self._kinds[address] = pages.kind_of(address)
        return self._kinds[address]

    def movable(self, addresses: Iterable[int]) -> list[int]:
        """Return the addresses that can get new pages, and cache their mappings for `has_moved`."""
        found = [address for address in addresses if self.kind(address) is not MemoryKind.FIXED]
        for address in found:
            self.allocation(address)
        return found

    def movable_in(self, pool: object) -> list[int]:
        blocks = self._pools.get(pool, ())
        # Skip the unused segments that vLLM has unmapped for good. torch still lists them.
        return self.movable(b.address for b in blocks if b.is_active or self.allocation(b.address))

    def has_moved(self, address: int, now: "PageMap") -> bool:
        return self.allocation(address) != now.allocation(address)


@attrs.frozen(eq=False)
class PausableMemory:
    """The memory of one graph that can be unmapped, or mapped to new pages.

    Attributes:
        before: The mappings before the pause.
        buffers: What the graph points at, by address. ``None`` is a block of a graph's pool.
        registered: The addresses that NCCL has registered, each with the cause and its remedy.
    """

    scope: Scope
    record: GraphRecord
    before: PageMap
    buffers: dict[int, BufferRef | None]
    registered: dict[int, str]

    @classmethod
    def of(cls, scope: Scope, record: GraphRecord, before: PageMap) -> Self:
        pool = before.movable_in(record.backend.pool)
        buffers: dict[int, BufferRef | None] = dict.fromkeys(pool)
        for audited in references.of([record]):
            used = {buffer.address: buffer for buffer in audited.uses if buffer.nbytes}
            buffers |= {address: used[address] for address in before.movable(sorted(used))}
            buffers |= {a: None for other in audited.borrowed for a in before.movable_in(other)}

        registered: dict[int, str] = {}
        if (use := record.attached.find(GroupUse)) and use.registered_by:
            passed = filter(None, map(before.blocks.at, sorted(use.arguments or ())))
            addresses = [*before.movable(block.address for block in passed), *pool]
            registered = dict.fromkeys(addresses, _registered_at_capture(use.registered_by))
        for registration in registrations.live():
            if record in registration.users:
                cause = f"It captured {registration}. Allocate that pool outside the memory saver"
                registered |= dict.fromkeys(before.movable_in(registration.pool.id), cause)
        return cls(scope, record, before, buffers, registered)

    def describe(self, address: int) -> str:
        if (buffer := self.buffers.get(address)) is not None:
            return buffer.describe(CheckCache())
        return f"{'its pool' if address in self.buffers else 'a buffer'}, at {address:#x}"

    def check_replay(self) -> None:
        """Raise `StaleGraph` if the graph's memory is paused, or NCCL's view of it is stale."""
        now = PageMap()
        if reason := self.still_paused(now):
            raise StaleGraph(f"cannot replay: {reason}. Resume the memory saver first.")
        if reason := self.stale_registration(now):
            raise StaleGraph(f"cannot replay: {reason}")

    def why_unsafe_to_pause(self) -> str | None:
        for address, cause in self.registered.items():
            if self.before.kind(address) is MemoryKind.PAUSABLE:
                return (
                    f"{self.record} holds NCCL on pausable memory ({self.describe(address)}), "
                    f"and would hang on the new pages. {cause}."
                )
        return None

    def still_paused(self, now: PageMap) -> str | None:
        """Describe a buffer that is unmapped, if any. The audit reports those that were freed."""
        for address in self.buffers:
            is_freed = self.before.blocks.at(address) and not now.blocks.at(address)
            if now.allocation(address) is None and not is_freed:
                return f"{self.record} points at paused memory ({self.describe(address)})"
        return None

    def stale_registration(self, now: PageMap) -> str | None:
        for address, cause in self.registered.items():
            if self.before.has_moved(address, now):
                return (
                    f"{self.record} holds NCCL on memory that has new pages "
                    f"({self.describe(address)}), and would hang. {cause}."
                )
        return None


def _registered_at_capture(variables: Iterable[str]) -> str:
    settings = " and ".join(f"{name}=0" for name in variables)
    return (
        f"NCCL's buffer registration was on when it was captured. Start again with {settings}, or "
        "call nccl.configure_graph_registration(pausable_pool=True) before any group is made"
    )
