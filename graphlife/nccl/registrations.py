"""Puts the pools that a program registers with torch's ``register_mem_pool`` in the ledger."""

from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup

from graphlife import _torch_compat
from graphlife.core import events
from graphlife.core.consensus.manifest import Item, Ranks
from graphlife.core.deadline import Deadline
from graphlife.core.errors import GraphlifeError, UsageError
from graphlife.core.graph import GraphRecord
from graphlife.core.interrupts import shielded
from graphlife.core.ledger import Entry, Phase, ResourceInfo, Step
from graphlife.core.patches import Method, Patches
from graphlife.core.scope import Scope, current_scope
from graphlife.nccl import groups, teardown
from graphlife.nccl.groups import GroupUse

_BACKENDS = [each for each in _torch_compat.NCCL_BACKENDS if hasattr(each, "register_mem_pool")]
_live: dict[tuple[int, object], "Registration"] = {}
"""Keyed by ``id(backend)`` and the pool's id. A registration keeps its back end alive."""


class Registration:
    """One ``MemPool`` that is registered with one group's NCCL communicator.

    Attributes:
        users: The graphs that captured NCCL on it. Registering again does not renew their handles.
    """

    def __init__(
        self, scope: Scope, group: ProcessGroup, backend: Any, pool: Any, is_symmetric: bool
    ) -> None:
        self.scope = scope
        self.group = group
        self.pool = pool
        self.users: set[GraphRecord] = set()
        self.is_active = True
        self.is_symmetric = is_symmetric
        self.ranks = _ranks_of(group, scope)
        self._backend = backend
        name = f"pool {pool.id} on {groups.describe(group)}"
        nbytes = sum(block.size for block in self._blocks().all)
        self.entry = Entry(
            ResourceInfo("registration", name, nbytes, scope.name),
            [Step(Phase.REGISTRATIONS, self._release)],
            subject=pool,
        )
        key, unpatch = (id(backend), pool.id), _patches.apply()
        _live[key] = self
        self.entry.on_close += (lambda: _live.pop(key), unpatch)
        scope.add(self.entry)
        teardown.release_before_destroy(self.entry, [group])

    def deregister(self) -> None:
        if self.is_active and self._has_communicator():
            self._unpatched("deregister_mem_pool")(self._backend, self.pool)
            self.is_active = False
            events.info("registration.dropped", **self.entry.fields())

    def reregister(self) -> None:
        if not self.is_active and self._has_communicator():
            self._unpatched("register_mem_pool")(self._backend, self.pool, self.is_symmetric)
            self.is_active = True
            events.info("registration.redone", **self.entry.fields())

    def track_use(self, record: GraphRecord, use: GroupUse) -> None:
        """Count a graph as a user if its collectives on this group may touch the pool."""
        if self.group in use.groups and (
            use.arguments is None
            or record.backend.pool == self.pool.id
            or any(map(self._blocks().at, use.arguments))
        ):
            self.users.add(record)
            record.held.add(self.entry.serial)
            record.on_end.append(lambda: self.users.discard(record))

    def __str__(self) -> str:
        return f"the registration of {self.entry.info.name} in {self.scope.name!r}"

    def _unpatched(self, method: str) -> Method:
        host = next(each for each in _BACKENDS if isinstance(self._backend, each))
        return _patches.original(host, method)

    def _has_communicator(self) -> bool:
        """Return False after a destroy, abort or NCCL error, when a pool call would crash torch."""
        # torch's watchdog aborts the communicator once NCCL reports an error.
        return not teardown.is_ending(self.group) and not int(self._backend.get_error())

    def _blocks(self) -> Any:
        from graphlife.devices.cuda.allocator import Blocks  # only CUDA needs NVIDIA's packages

        return Blocks(self.pool.id)

    def _release(self, deadline: Deadline) -> None:
        if users := sorted(map(str, self.users.copy())):
            raise GraphlifeError(f"{users[0]} still uses it. Close that graph's session first.")
        self.deregister()


def live() -> list[Registration]:
    return list(_live.values())


def _ranks_of(group: ProcessGroup, scope: Scope) -> Ranks:
    return tuple(sorted({*dist.get_process_group_ranks(group)} & {*scope.ranks}))


@shielded
def _register(original: Method, backend: Any, pool: Any, symm: bool = False) -> None:
    scope = current_scope()
    group = next((g for g, each in groups.nccl_backends().items() if each is backend), None)
    if known := _live.get((id(backend), getattr(pool, "id", None))):
        original(backend, pool, symm)
        known.is_active = True
    elif scope is None or group is None or not scope.is_cuda:
        original(backend, pool, symm)
    else:
        scope.require_no_capture("register a pool")
        ranks = _ranks_of(group, scope)
        text = f"a {'symmetric ' if symm else ''}registration on {groups.describe(group)}"
        if symm:  # vote first, since this call is collective and cannot be cancelled
            scope.agree(text, ranks=ranks, compare=False)
        original(backend, pool, symm)
        Registration(scope, group, backend, pool, symm)
        scope.manifest.append(Item(text, ranks))


@shielded
def _deregister(original: Method, backend: Any, pool: Any) -> None:
    if (known := _live.get((id(backend), getattr(pool, "id", None)))) is None:
        original(backend, pool)
    elif users := sorted(map(str, known.users.copy())):
        raise UsageError(f"cannot end {known}: {users[0]} uses it. Close or drop that graph first.")
    else:
        known.deregister()
        known.entry.close()


_patches = Patches(
    {(each, "register_mem_pool"): _register for each in _BACKENDS}
    | {(each, "deregister_mem_pool"): _deregister for each in _BACKENDS}
)
intercepting = _patches.applied
