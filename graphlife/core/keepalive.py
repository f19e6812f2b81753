"""Memory that stays in the ledger for as long as it has users, such as graphs."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterable

import torch

from graphlife.core.graph import GraphRecord
from graphlife.core.ledger import Entry, Phase, ResourceInfo, Step
from graphlife.core.scope import Scope
from graphlife.core.storages import StorageRef

RETAINED = "pinned"
WORKSPACE = "workspace"

_NO_WORK = Step(Phase.LOCAL, lambda deadline: None)

_holds: dict[Hashable, "KeepAlive"] = {}
lock = threading.RLock()
"""Held from finding a hold to joining it. Graphs can be dropped, and so leave, on any thread."""


class KeepAlive:
    """Ends with its last user, or when its owner releases it."""

    def __init__(
        self, key: Hashable, info: ResourceInfo, scope: Scope | None, let_go: Callable[[], object]
    ) -> None:
        self.entry = Entry(info, [_NO_WORK])
        self.entry.on_close += (functools.partial(_holds.pop, key), let_go)
        self._users: set[object] = set()
        _holds[key] = self
        if scope is None:
            self.entry.open()
        else:
            scope.add(self.entry)

    def acquire(self, user: object) -> None:
        self._users.add(user)

    def release(self, user: object) -> None:
        with lock:
            self._users.discard(user)
            if not self._users:
                self.entry.close()

    def retain_for(self, record: GraphRecord) -> None:
        """Last at least as long as that graph."""
        if record not in self._users:
            self.acquire(record)
            record.held.add(self.entry.serial)
            record.on_end.append(lambda: self.release(record))


class RetainedStorage(KeepAlive):
    """Keeps a storage alive. It cannot keep ``resize_()`` from moving it."""

    def __init__(self, seen: StorageRef, info: ResourceInfo, scope: Scope | None) -> None:
        self.seen = seen
        self.storage: torch.UntypedStorage | None = seen.reference()
        super().__init__(_key(scope, seen), info, scope, self._let_go)

    def _let_go(self) -> None:
        self.storage = None


def retain(scope: Scope, record: GraphRecord, refs: Iterable[StorageRef]) -> list[RetainedStorage]:
    """Keep live storages for the life of a graph. A scope lists each storage once."""
    retained: list[RetainedStorage] = []

    def release_all() -> None:  # one callback, since a graph may have a thousand of them
        for each in retained:
            each.release(record)

    record.on_end.append(release_all)
    with lock:
        for seen in refs:
            kept = _holds.get(_key(scope, seen))
            if not isinstance(kept, RetainedStorage):
                info = ResourceInfo(RETAINED, str(seen), seen.nbytes, scope.name)
                kept = RetainedStorage(seen, info, scope)
            kept.acquire(record)
            record.held.add(kept.entry.serial)
            retained.append(kept)
    return retained


def find(key: Hashable) -> KeepAlive | None:
    return _holds.get(key)


def retained_storages() -> list[RetainedStorage]:
    return [hold for hold in _holds.copy().values() if isinstance(hold, RetainedStorage)]


def _key(scope: Scope | None, seen: StorageRef) -> Hashable:
    return scope, id(seen.reference()), seen.address, seen.nbytes
