"""Memory that stays in the ledger for as long as it has users, such as graphs."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable

import torch

from graphlife.core.graph import GraphRecord
from graphlife.core.ledger import NO_WORK, Entry, ResourceInfo
from graphlife.core.scope import Scope
from graphlife.core.storages import StorageRef

RETAINED = "pinned"
WORKSPACE = "workspace"

_by_key: dict[Hashable, "KeepAlive"] = {}
_by_storage: dict[int, list["RetainedStorage"]] = {}  # by the id of the storage's weak reference
lock = threading.RLock()
"""Lock it from `find` to `acquire`: any thread can drop a graph, which then calls `release`."""


class KeepAlive:
    """A ledger entry that closes when its last user releases it, or when its scope ends."""

    def __init__(
        self, key: Hashable, info: ResourceInfo, scope: Scope | None, on_close: Callable[[], object]
    ) -> None:
        self.entry = Entry(info, [NO_WORK])
        self.entry.on_close += (functools.partial(_by_key.pop, key), on_close)
        self._users: set[object] = set()
        _by_key[key] = self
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

    def users(self) -> list[object]:
        return list(self._users)

    def retain_for(self, record: GraphRecord) -> None:
        """Make the graph a user, until its capture fails or it is released."""
        if record not in self._users:
            self.acquire(record)
            record.held.add(self.entry.serial)
            record.on_end.append(lambda: self.release(record))


class RetainedStorage(KeepAlive):
    """Keeps a storage alive. It cannot keep ``resize_()`` from moving it."""

    def __init__(self, seen: StorageRef, info: ResourceInfo, scope: Scope | None) -> None:
        self.seen = seen
        self.storage: torch.UntypedStorage | None = seen.reference()
        super().__init__(_key(scope, seen), info, scope, self._forget)
        if info.kind == RETAINED:
            _by_storage.setdefault(id(seen.reference), []).append(self)

    def let_go(self) -> None:
        """Stop keeping the storage alive, but stay in the ledger. Its graphs must not replay."""
        self.storage = None

    def take_back(self) -> None:
        """Undo `let_go`, if the storage is still alive."""
        if self.entry.is_live:
            self.storage = self.seen.reference()

    def _forget(self) -> None:
        self.let_go()
        if self in (others := _by_storage.get(key := id(self.seen.reference), [])):
            others.remove(self)
            if not others:
                del _by_storage[key]


def retain(scope: Scope, record: GraphRecord, refs: Iterable[StorageRef]) -> list[RetainedStorage]:
    """Keep storages alive as long as the graph. A scope has one entry for each storage."""
    retained: list[RetainedStorage] = []

    def release_all() -> None:  # one callback, since a graph may have a thousand of them
        for each in retained:
            each.release(record)

    record.on_end.append(release_all)
    with lock:
        for ref in refs:
            kept = _by_key.get(_key(scope, ref))
            if not isinstance(kept, RetainedStorage):
                info = ResourceInfo(RETAINED, str(ref), ref.nbytes, scope.name)
                kept = RetainedStorage(ref, info, scope)
            elif kept.storage is None:
                kept.take_back()
            kept.acquire(record)
            record.held.add(kept.entry.serial)
            retained.append(kept)
    return retained


def find(key: Hashable) -> KeepAlive | None:
    return _by_key.get(key)


def retainers_of(storage: torch.UntypedStorage) -> list[RetainedStorage]:
    """Return the entries that retain ``storage`` for graphs: one for each scope and address."""
    return list(_by_storage.get(id(weakref.ref(storage)), ()))


def retained_storages() -> list[RetainedStorage]:
    return [kept for kept in _by_key.copy().values() if isinstance(kept, RetainedStorage)]


def _key(scope: Scope | None, ref: StorageRef) -> Hashable:
    return scope, id(ref.reference), ref.address, ref.nbytes
