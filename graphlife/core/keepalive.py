"""Memory that stays in the ledger for as long as it has users, such as graphs."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterable

import torch

from graphlife.core.capture import Capture
from graphlife.core.graph import Graph
from graphlife.core.ledger import Entry, Phase, ResourceInfo, Step
from graphlife.core.scope import Scope
from graphlife.core.storages import StorageRef

PINNED = "pinned"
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

    def join(self, user: object) -> None:
        self._users.add(user)

    def leave(self, user: object) -> None:
        with lock:
            self._users.discard(user)
            if not self._users:
                self.entry.close()

    def serve(self, graph: Graph, on_end: list[Callable[[], object]]) -> None:
        """Last at least until ``on_end`` is run, which is the end of ``graph``."""
        if graph not in self._users:
            self.join(graph)
            graph._held.add(self.entry.serial)
            on_end.append(lambda: self.leave(graph))


class RetainedStorage(KeepAlive):
    """Keeps a storage alive. It cannot keep ``resize_()`` from moving it."""

    def __init__(self, seen: StorageRef, info: ResourceInfo, scope: Scope | None) -> None:
        self.seen = seen
        self.storage: torch.UntypedStorage | None = seen.reference()
        super().__init__(_key(scope, seen), info, scope, self._let_go)

    def _let_go(self) -> None:
        self.storage = None


def pin(capture: Capture, sightings: Iterable[StorageRef]) -> list[RetainedStorage]:
    """Keep live storages for the life of the graph. An owner lists each storage once."""
    scope, graph = capture.scope, capture.graph
    pins: list[RetainedStorage] = []

    def unpin() -> None:
        for hold in pins:
            hold.leave(graph)

    capture.on_end.append(unpin)
    with lock:
        for seen in sightings:
            hold = _holds.get(_key(scope, seen))
            if not isinstance(hold, RetainedStorage):
                info = ResourceInfo(PINNED, str(seen), seen.nbytes, scope.name)
                hold = RetainedStorage(seen, info, scope)
            hold.join(graph)
            graph._held.add(hold.entry.serial)
            pins.append(hold)
    return pins


def find(key: Hashable) -> KeepAlive | None:
    return _holds.get(key)


def retained_storages() -> list[RetainedStorage]:
    return [hold for hold in _holds.copy().values() if isinstance(hold, RetainedStorage)]


def _key(scope: Scope | None, seen: StorageRef) -> Hashable:
    return scope, id(seen.reference()), seen.address, seen.nbytes
