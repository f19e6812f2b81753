"""Which of a graph's memory a pause can take away, and whether that is back."""

import collections
from collections.abc import Iterable

import attrs

from graphlife.audit import references
from graphlife.audit.buffers import BufferRef, CheckCache
from graphlife.audit.references import GraphReferences
from graphlife.core.graph import Graph
from graphlife.core.scope import Scope
from graphlife.devices.cuda import pages
from graphlife.devices.cuda.allocator import Block, Blocks
from graphlife.devices.cuda.memory import Allocation, allocations
from graphlife.devices.cuda.pages import Kind
from graphlife.nccl import groups, registrations, variables
from graphlife.nccl.variables import GRAPH_REGISTER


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
    graph: Graph
    footprint: GraphReferences | None
    then: PageMap
    buffers: dict[int, BufferRef | None]
    registered: dict[int, str]

    def __str__(self) -> str:
        return f"graph {self.graph.label!r} of {self.scope.name!r}"

    @property
    def is_live(self) -> bool:
        graph, entry = self.scope.graphs.get(self.graph.label, (None, None))
        return graph is self.graph and entry is not None and entry.is_live

    def describe(self, address: int) -> str:
        target = self.buffers.get(address)
        return (
            target.describe(CheckCache(is_brief=True)) if target else f"its pool, at {address:#x}"
        )

    def hazard(self) -> str | None:
        """Why a pause would ruin the graph."""
        for address, cause in self.registered.items():
            if self.then.kind(address) is Kind.PAUSABLE:
                holds = "holds" if groups.use_of(self.graph) else "is not audited, so it may hold"
                return (
                    f"{self} {holds} NCCL on pausable memory ({self.describe(address)}), and would "
                    f"hang on the new pages. {cause}."
                )
        return None

    def absence(self, now: PageMap) -> str | None:
        """What is still paused. What torch has freed meanwhile is for the audit to report."""
        for address in self.buffers:
            is_freed = self.then.blocks.at(address) and not now.blocks.at(address)
            if now.allocation(address) is None and not is_freed:
                return f"{self} points at paused memory ({self.describe(address)})"
        return None

    def staleness(self, now: PageMap) -> str | None:
        for address, cause in self.registered.items():
            if self.then.has_moved(address, now):
                return (
                    f"{self} holds NCCL on memory that has new pages ({self.describe(address)}), "
                    f"and would hang. {cause}."
                )
        return None


def pausable_memory_of(
    graphs: Iterable[tuple[Scope, Graph]], then: PageMap
) -> list[PausableMemory]:
    footprints = {each.graph: each for each in references.live()}
    return [_needs(scope, graph, footprints.get(graph), then) for scope, graph in graphs]


def _registered_at_capture(variables: Iterable[str]) -> str:
    settings = " and ".join(f"{name}=0" for name in variables)
    return (
        f"NCCL's buffer registration was on when it was captured. Start again with {settings}, or "
        "call nccl.configure_graph_registration(pausable_pool=True) before any group is made"
    )


def _needs(
    scope: Scope, graph: Graph, traced: GraphReferences | None, then: PageMap
) -> PausableMemory:
    pool = then.of_pool(graph._pool)
    buffers: dict[int, BufferRef | None] = dict.fromkeys(pool)
    if traced is not None:
        targets = {target.address: target for target in traced.uses if target.nbytes}
        buffers |= {address: targets[address] for address in then.movable(sorted(targets))}
        buffers |= {address: None for other in traced.borrowed for address in then.of_pool(other)}

    registered: dict[int, str] = {}
    if (use := groups.use_of(graph)) is None:
        # Unread, it may have NCCL's kernels from a communicator that torch does not know.
        if traced is None and len(scope.ranks) > 1 and variables.in_force(GRAPH_REGISTER).is_on:
            registered = dict.fromkeys(pool, _registered_at_capture([GRAPH_REGISTER]))
    elif use.registered_by:
        passed = filter(None, map(then.blocks.at, sorted(use.words or ())))
        addresses = [*then.movable(block.address for block in passed), *pool]
        registered = dict.fromkeys(addresses, _registered_at_capture(use.registered_by))
    for registration in registrations.live():
        if use in registration.users:
            cause = f"It captured {registration}. Allocate that pool outside the memory saver"
            registered |= dict.fromkeys(then.of_pool(registration.pool.id), cause)
    return PausableMemory(scope, graph, traced, then, buffers, registered)
