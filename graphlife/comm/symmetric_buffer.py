"""Symmetric memory: a region on each rank that all map. It is freed once no peer maps it."""

from typing import Any

from graphlife.core.consensus.sequence import StoreLost, name_ranks
from graphlife.core.consensus.store_group import StoreGroup
from graphlife.core.consensus.store_vote import StoreVote
from graphlife.core.deadline import Deadline
from graphlife.core.device import IpcBuffer, StatusFlags
from graphlife.core.errors import CaptureAborted, DeadlineExceeded
from graphlife.core.ledger import Phase, Step
from graphlife.core.scope import Scope


class SymmetricBuffer:
    """Set up by `export`, `exchange_handles` and `attach`. `release_steps` undo any part of that.

    Attributes:
        group: Global ranks, in the group's order. An index is a position in it.
        ranks: The same, sorted.
    """

    def __init__(self, scope: Scope, store_group: StoreGroup, transport: str, nbytes: int) -> None:
        self.scope = scope
        self.group = store_group.ranks
        self.ranks = tuple(sorted(store_group.ranks))
        self.index = store_group.ranks.index(store_group.rank)
        self.imports: dict[int, IpcBuffer] = {}
        self.flags: StatusFlags
        self._transport = scope.device.transports[transport]
        self._own: IpcBuffer | None = None
        self._allocations: list[IpcBuffer | StatusFlags] = []
        self._unmapped: StoreVote | None = None
        self._may_be_mapped = False
        self.nbytes = -(-nbytes // self._transport.granularity) * self._transport.granularity

    @property
    def regions(self) -> list[Any]:
        """Every rank's region, by index. Their class depends on the transport."""
        return [self.imports.get(index, self._own) for index in range(len(self.group))]

    def export(self) -> None:
        self.flags = self.scope.device.flags()
        self._allocations.append(self.flags)
        self._own = self._transport.export(self.nbytes, Deadline(self.scope.timeout))
        self._allocations.append(self._own)

    def exchange_handles(self, purpose: str) -> dict[int, str]:
        """Return, by index, the IPC handles of the peers that have exported. It is collective."""
        scope, handle = self.scope, self._own and self._own.handle
        self._may_be_mapped = True
        try:
            agreed = scope.agree(purpose, handle, ranks=self.ranks)
        except CaptureAborted:
            self._may_be_mapped = isinstance(scope.abort, StoreLost)  # else nobody got the handle
            raise
        self._unmapped = StoreVote(scope.store_group, self.ranks, f"{agreed.key}/unmapped")
        handles = {self.group.index(rank): handle for rank, handle in agreed.payloads.items()}
        return {index: handle for index, handle in handles.items() if index != self.index}

    def attach(self, index: int, handle: str) -> None:
        self.imports[index] = self._transport.attach(handle)

    def release_steps(self) -> list[Step]:
        return [
            Step(Phase.IMPORTS, self._unmap),
            Step(Phase.IMPORTS, self._report_unmapped),
            Step(Phase.AGREE, self._await_peers),
            Step(Phase.EXPORTS, self._free),
        ]

    def _unmap(self, deadline: Deadline) -> None:
        for index, region in list(self.imports.items()):
            region.close()
            del self.imports[index]

    def _report_unmapped(self, deadline: Deadline) -> None:
        if self._unmapped is not None:
            self._require_store(deadline)
            self._unmapped.arrive()

    def _await_peers(self, deadline: Deadline) -> None:
        if not self._may_be_mapped:
            return
        if self._unmapped is None:
            raise DeadlineExceeded("the store failed as it opened, so any peer may still map it")
        self._require_store(deadline)
        if not self._unmapped.all_arrived(deadline):
            missing = self._unmapped.missing()
            self.scope.store_group.timed_out_ranks.update(missing)
            raise DeadlineExceeded(
                f"{name_ranks(missing) or 'a peer'} may still map it after {deadline.seconds:g} s"
            )

    def _require_store(self, deadline: Deadline) -> None:
        """Raise at once if the store has timed out, so that each channel does not wait again."""
        if self.scope.store_group.has_failed and not deadline.remaining:
            raise DeadlineExceeded("the group's store has stopped answering")

    def _free(self, deadline: Deadline) -> None:
        self._own = None
        while self._allocations:
            self._allocations[-1].close()
            self._allocations.pop()
