"""Which of a graph's memory a pause can take away, and whether that is back."""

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
from graphlife.devices.cuda.pages import Kind
from graphlife.nccl import registrations
from graphlife.nccl.groups import GroupUse


class PageMap:
    """What is mapped where, at one moment."""

    def __init__(self) -> None:
        self.blocks = Blocks()
        self.pools: dict[object, list[Block]] = collections.defaultdict(list)
        for block in self.blocks.all:
            self.pools[block.pool].append(block)
        self._found: dict[int, Allocation | None] = {}
        self._kinds: dict[int, Kind] = {}

    def allocation(self, address: int) -> Allocation | None:
        if address not in self._found:
            self._found[address] = allocations([address]).get(address)
        return self._found[address]

    def kind(self, address: int) -> Kind:
        """What torch holds and the driver does not know is paused already."""
        if address not in self._kinds:
            block = self.blocks.at(address)
            if block is not None and block.is_expandable:
                self._kinds[address] = Kind.FIXED
            elif block is not None and self.allocation(address) is None:
                self._kinds[address] = Kind.PAUSABLE
            else:
                self._kinds[address] = pages.kind_of(address)
        return self._kinds[address]

    def movable(self, addresses: Iterable[int]) -> list[int]:
        """It also fixes where each is mapped, for later questions."""
        found = [address for address in addresses if self.kind(address) is not Kind.FIXED]
        for address in found:
            self.allocation(address)
        return found

    def of_pool(self, pool: object) -> list[int]:
        """vLLM unmaps a pool's unused segments for good, and torch goes on listing them."""
        blocks = self.pools.get(pool, ())
        return self.movable(b.address for b in blocks if b.is_active or self.allocation(b.address))

    def has_moved(self, address: int, now: "PageMap") -> bool:
        return self.allocation(address) != now.allocation(address)


@attrs.frozen(eq=False)
class PausableMemory:
    """The movable memory of one graph.

    Attributes:
        then: The memory as it was before the pause.
        buffers: By address. ``None`` stands for a part of a graph's pool.
        registered: The addresses whose pages NCCL relies on, each with the cause and its remedy.
    """

    scope: Scope
    record: GraphRecord
    then: PageMap
    buffers: dict[int, BufferRef | None]
    registered: dict[int, str]

    @classmethod
    def of(cls, scope: Scope, record: GraphRecord, then: PageMap) -> Self:
        pool = then.of_pool(record.backend.pool)
        buffers: dict[int, BufferRef | None] = dict.fromkeys(pool)
        for audited in references.of([record]):
            targets = {target.address: target for target in audited.uses if target.nbytes}
            buffers |= {address: targets[address] for address in then.movable(sorted(targets))}
            buffers |= {a: None for other in audited.borrowed for a in then.of_pool(other)}

        registered: dict[int, str] = {}
        if (use := record.attached.find(GroupUse)) and use.registered_by:
            passed = filter(None, map(then.blocks.at, sorted(use.arguments)))
            addresses = [*then.movable(block.address for block in passed), *pool]
            registered = dict.fromkeys(addresses, _registered_at_capture(use.registered_by))
        for registration in registrations.live():
            if record in registration.users:
                cause = f"It captured {registration}. Allocate that pool outside the memory saver"
                registered |= dict.fromkeys(then.of_pool(registration.pool.id), cause)
        return cls(scope, record, then, buffers, registered)

    def describe(self, address: int) -> str:
        if (target := self.buffers.get(address)) is not None:
            return target.describe(CheckCache(is_brief=True))
        return f"{'its pool' if address in self.buffers else 'a buffer'}, at {address:#x}"

    def check_replay(self) -> None:
        """Raise `StaleGraph` if the graph's memory is paused, or NCCL's view of it is stale."""
        now = PageMap()
        if reason := self.still_paused(now):
            raise StaleGraph(f"cannot replay: {reason}. Resume the memory saver first.")
        if reason := self.stale_registration(now):
            raise StaleGraph(f"cannot replay: {reason}")

    def why_unsafe_to_pause(self) -> str | None:
        """Why a pause would ruin the graph."""
        for address, cause in self.registered.items():
            if self.then.kind(address) is Kind.PAUSABLE:
                return (
                    f"{self.record} holds NCCL on pausable memory ({self.describe(address)}), "
                    f"and would hang on the new pages. {cause}."
                )
        return None

    def still_paused(self, now: PageMap) -> str | None:
        """What is still paused. What torch has freed meanwhile is for the audit to report."""
        for address in self.buffers:
            is_freed = self.then.blocks.at(address) and not now.blocks.at(address)
            if now.allocation(address) is None and not is_freed:
                return f"{self.record} points at paused memory ({self.describe(address)})"
        return None

    def stale_registration(self, now: PageMap) -> str | None:
        for address, cause in self.registered.items():
            if self.then.has_moved(address, now):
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
