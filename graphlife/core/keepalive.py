"""Memory that stays in the ledger for as long as it has users, such as graphs."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterable

import torch

from graphlife.core.capture import Capture
from graphlife.core.graph import Graph
from graphlife.core.ledger import Entry, Phase, ResourceInfo, Step
from graphlife.core.owner import Owner
from graphlife.devices.storages import Sighting

PINNED = "pinned"
WORKSPACE = "workspace"

_NO_WORK = Step(Phase.LOCAL, lambda deadline: None)

_holds: dict[Hashable, "Hold"] = {}
lock = threading.RLock()
"""Held from finding a hold to joining it. Graphs can be dropped, and so leave, on any thread."""


class Hold:
    """Ends with its last user, or when its owner releases it."""

    def __init__(
        self, key: Hashable, info: ResourceInfo, owner: Owner | None, let_go: Callable[[], object]
    ) -> None:
        self.entry = Entry(info, [_NO_WORK])
        self.entry.on_close += (functools.partial(_holds.pop, key), let_go)
        self._users: set[object] = set()
        _holds[key] = self
        if owner is None:
            self.entry.open()
        else:
            owner.add(self.entry)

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


class StorageHold(Hold):
    """Keeps a storage alive. It cannot keep ``resize_()`` from moving it."""

    def __init__(self, seen: Sighting, info: ResourceInfo, owner: Owner | None) -> None:
        self.seen = seen
        self.storage: torch.UntypedStorage | None = seen.reference()
        super().__init__(_key(owner, seen), info, owner, self._let_go)

    def _let_go(self) -> None:
        self.storage = None


def pin(capture: Capture, sightings: Iterable[Sighting]) -> list[StorageHold]:
    """Keep live storages for the life of the graph. An owner lists each storage once."""
    owner, graph = capture.owner, capture.graph
    pins: list[StorageHold] = []

    def unpin() -> None:
        for hold in pins:
            hold.leave(graph)

    capture.on_end.append(unpin)
    with lock:
        for seen in sightings:
            hold = _holds.get(_key(owner, seen))
            if not isinstance(hold, StorageHold):
                info = ResourceInfo(PINNED, str(seen), seen.nbytes, owner.name)
                hold = StorageHold(seen, info, owner)
            hold.join(graph)
            graph._held.add(hold.entry.serial)
            pins.append(hold)
    return pins


def find(key: Hashable) -> Hold | None:
    return _holds.get(key)


def storage_holds() -> list[StorageHold]:
    return [hold for hold in _holds.copy().values() if isinstance(hold, StorageHold)]


def _key(owner: Owner | None, seen: Sighting) -> Hashable:
    return owner, id(seen.reference()), seen.address, seen.nbytes
