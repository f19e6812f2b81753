"""CUDA graphs from ``suspend()`` to ``resume()``."""

from collections.abc import Sequence

from graphlife.audit import references
from graphlife.core.consensus.manifest import Item
from graphlife.core.errors import StaleGraph, UsageError
from graphlife.core.scope import Scope
from graphlife.devices.cuda.pages import Kind
from graphlife.nccl import registrations
from graphlife.sleep.backup import PoolBackup
from graphlife.sleep.pausable import PageMap, pausable_memory_of


class SleepState:
    """A `graphlife.core.hooks.SleepState`."""

    def __init__(self, scopes: Sequence[Scope]) -> None:
        self._name = scopes[0].name
        then = self._then = PageMap()
        graphs = ((o, graph) for o in scopes for graph, entry in o.graphs.values() if entry.is_live)
        self._needs = pausable_memory_of(graphs, then)
        self._pools = {
            r: then.of_pool(r.pool.id) for r in registrations.live() if r.scope in scopes
        }
        self._moving = {
            registration
            for registration, addresses in self._pools.items()
            if any(then.kind(address) is Kind.PAUSABLE for address in addresses)
        }
        hazards = [each.hazard() for each in self._needs]
        hazards += (
            f"{user} has captured {registration}, whose pool is pausable. Close that graph's "
            "session first, or allocate the pool outside the memory saver."
            for registration in self._moving
            for user in registration.users
        )
        if hazard := next(filter(None, hazards), None):
            raise UsageError(f"cannot suspend {self._name!r}: {hazard}")
        self._keepsake = PoolBackup(self._needs, then)

    def begin(self) -> None:
        for each in self._needs:
            if each.footprint is not None:
                each.footprint.pauses.add(self)
        for registration in self._to_redo():
            registration.drop()

    def restore(self) -> list[Item]:
        now, lead = PageMap(), f"cannot resume {self._name!r}"
        live = [each for each in self._needs if each.is_live]
        absences = [each.absence(now) for each in live]
        for registration, addresses in self._pools.items():
            held = [a for a in addresses if registration.entry.is_live and now.blocks.at(a)]
            if not all(map(now.allocation, held)):
                absences.append(f"the memory of {registration} is paused")
            elif any(self._then.has_moved(address, now) for address in held):
                self._moving.add(registration)
        if absence := next(filter(None, absences), None):
            raise UsageError(f"{lead}: {absence}. Resume every tag of the memory saver first.")
        if staleness := next(filter(None, (each.staleness(now) for each in live)), None):
            raise StaleGraph(f"{lead}: {staleness}")
        self._keepsake.restore(now)
        symmetric = (registration for registration in self._to_redo() if registration.is_symmetric)
        return [Item(f"a symmetric registration in {r.scope.name!r}", r.ranks) for r in symmetric]

    def register(self) -> None:
        for registration in self._to_redo():
            registration.drop()  # if its pages moved against our expectation
            registration.redo()

    def end(self) -> None:
        traced = [each.footprint for each in self._needs if each.footprint and each.is_live]
        for each in traced:
            each.pauses.discard(self)
        self._keepsake.report()
        references.examine(traced)

    def _to_redo(self) -> list[registrations.Registration]:
        """In the order in which they were made, which is the same on every rank."""
        return [r for r in self._pools if r in self._moving and r.entry.is_live]
