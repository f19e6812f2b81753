"""Keeps track of CUDA graphs' memory and NCCL registrations from ``suspend()`` to ``resume()``."""

from collections.abc import Sequence

from graphlife.audit import references
from graphlife.core.consensus.manifest import Item
from graphlife.core.errors import StaleGraph, UsageError
from graphlife.core.scope import Scope
from graphlife.devices.cuda.pages import MemoryKind
from graphlife.nccl import registrations
from graphlife.sleep.backup import PoolBackup
from graphlife.sleep.pausable import PageMap, PausableMemory


class SleepState:
    """The memory and registrations of suspended graphs. Each method can be repeated.

    The constructor raises `UsageError` if the graphs would not survive a pause.
    """

    def __init__(self, scopes: Sequence[Scope]) -> None:
        self._name = scopes[0].name
        before = self._before = PageMap()
        self._graphs = [PausableMemory.of(s, r, before) for s in scopes for r in s.live_graphs()]
        ours = (r for r in registrations.live() if r.scope in scopes)
        pools = self._pools = {r: before.movable_in(r.pool.id) for r in ours}
        self._moving = {r for r in pools if MemoryKind.PAUSABLE in map(before.kind, pools[r])}
        reasons = [each.why_unsafe_to_pause() for each in self._graphs]
        reasons += (
            f"{user} has captured {registration}, whose pool is pausable. Close that graph's "
            "session first, or allocate the pool outside the memory saver."
            for registration in self._moving
            for user in registration.users
        )
        if reason := next(filter(None, reasons), None):
            raise UsageError(f"cannot suspend {self._name!r}: {reason}")
        self._backup = PoolBackup(self._graphs, before)

    def begin(self) -> None:
        """Pause the audit and deregister pausable pools, once the ranks have agreed to suspend."""
        for audited in references.of(each.record for each in self._graphs):
            audited.pauses.add(self)
        for registration in self._to_reregister():
            registration.deregister()

    def restore(self) -> list[Item]:
        """Restore contents, or raise. Return the collective calls that `register` will make."""
        now, prefix = PageMap(), f"cannot resume {self._name!r}"
        live = [each for each in self._graphs if each.record.is_live]
        paused = [each.still_paused(now) for each in live]
        for registration, addresses in self._pools.items():
            blocks = [a for a in addresses if registration.entry.is_live and now.blocks.at(a)]
            if not all(map(now.allocation, blocks)):
                paused.append(f"the memory of {registration} is paused")
            elif any(self._before.has_moved(address, now) for address in blocks):
                self._moving.add(registration)
        if reason := next(filter(None, paused), None):
            raise UsageError(f"{prefix}: {reason}. Resume every tag of the memory saver first.")
        if reason := next(filter(None, (each.stale_registration(now) for each in live)), None):
            raise StaleGraph(f"{prefix}: {reason}")
        self._backup.restore(now)
        symmetric = (r for r in self._to_reregister() if r.is_symmetric)
        return [Item(f"a symmetric registration in {r.scope.name!r}", r.ranks) for r in symmetric]

    def register(self) -> None:
        """Register the pausable pools again. That is collective for a symmetric one."""
        for registration in self._to_reregister():
            registration.deregister()  # `begin` did not, if the pool seemed not to be pausable
            registration.reregister()

    def end(self) -> None:
        """Report losses and audit the graphs again, once the ranks have agreed to resume."""
        audited = references.of(each.record for each in self._graphs)
        for each in audited:
            each.pauses.discard(self)
        self._backup.report()
        references.examine(audited)

    def _to_reregister(self) -> list[registrations.Registration]:
        """Return the registrations whose pools move, oldest first, as on every other rank."""
        return [r for r in self._pools if r in self._moving and r.entry.is_live]
