"""CUDA graphs from ``suspend()`` to ``resume()``."""

from collections.abc import Sequence

from graphlife.audit import references
from graphlife.core.consensus.manifest import Item
from graphlife.core.errors import StaleGraph, UsageError
from graphlife.core.scope import Scope
from graphlife.devices.cuda.pages import Kind
from graphlife.nccl import registrations
from graphlife.sleep.backup import PoolBackup
from graphlife.sleep.pausable import PageMap, PausableMemory


class SleepState:
    """The memory and registrations of suspended graphs. Each method can be repeated.

    Making one raises `UsageError` if the graphs would not survive a pause.
    """

    def __init__(self, scopes: Sequence[Scope]) -> None:
        self._name = scopes[0].name
        then = self._then = PageMap()
        self._graphs = [PausableMemory.of(s, r, then) for s in scopes for r in s.live_graphs()]
        self._pools = {
            r: then.of_pool(r.pool.id) for r in registrations.live() if r.scope in scopes
        }
        self._moving = {
            registration
            for registration, addresses in self._pools.items()
            if any(then.kind(address) is Kind.PAUSABLE for address in addresses)
        }
        hazards = [each.why_unsafe_to_pause() for each in self._graphs]
        hazards += (
            f"{user} has captured {registration}, whose pool is pausable. Close that graph's "
            "session first, or allocate the pool outside the memory saver."
            for registration in self._moving
            for user in registration.users
        )
        if hazard := next(filter(None, hazards), None):
            raise UsageError(f"cannot suspend {self._name!r}: {hazard}")
        self._backup = PoolBackup(self._graphs, then)

    def begin(self) -> None:
        """Let go of what a pause would spoil, once the ranks have agreed to suspend."""
        for audited in references.of(each.record for each in self._graphs):
            audited.pauses.add(self)
        for registration in self._to_redo():
            registration.drop()

    def restore(self) -> list[Item]:
        """Put contents back, or raise. Returns the collective calls that `register` will make."""
        now, lead = PageMap(), f"cannot resume {self._name!r}"
        live = [each for each in self._graphs if each.record.is_live]
        absences = [each.still_paused(now) for each in live]
        for registration, addresses in self._pools.items():
            held = [a for a in addresses if registration.entry.is_live and now.blocks.at(a)]
            if not all(map(now.allocation, held)):
                absences.append(f"the memory of {registration} is paused")
            elif any(self._then.has_moved(address, now) for address in held):
                self._moving.add(registration)
        if absence := next(filter(None, absences), None):
            raise UsageError(f"{lead}: {absence}. Resume every tag of the memory saver first.")
        if staleness := next(filter(None, (each.stale_registration(now) for each in live)), None):
            raise StaleGraph(f"{lead}: {staleness}")
        self._backup.restore(now)
        symmetric = (registration for registration in self._to_redo() if registration.is_symmetric)
        return [Item(f"a symmetric registration in {r.scope.name!r}", r.ranks) for r in symmetric]

    def register(self) -> None:
        """Take again what `begin` let go of. It may be collective."""
        for registration in self._to_redo():
            registration.drop()  # if its pages moved against our expectation
            registration.redo()

    def end(self) -> None:
        traced = references.of(each.record for each in self._graphs)
        for each in traced:
            each.pauses.discard(self)
        self._backup.report()
        references.examine(traced)

    def _to_redo(self) -> list[registrations.Registration]:
        """In the order in which they were made, which is the same on every rank."""
        return [r for r in self._pools if r in self._moving and r.entry.is_live]
