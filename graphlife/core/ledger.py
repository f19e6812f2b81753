"""The ledger: every resource that this process has taken and not yet released."""

import enum
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import attrs

from graphlife.core import events
from graphlife.core.consensus.manifest import Ranks
from graphlife.core.deadline import Deadline


@runtime_checkable
class Resource(Protocol):
    """Something that must live as long as the graphs of a ``CaptureSession``."""

    @property
    def kind(self) -> str: ...

    @property
    def name(self) -> str: ...

    @property
    def nbytes(self) -> int: ...

    def release(self) -> object:
        """Called once the graphs are gone. If it raises, the next ``close()`` calls it again."""


@attrs.frozen
class ResourceInfo:
    """One line of the ledger. ``owner`` is a path of names, such as ``boot/target``."""

    kind: str
    name: str
    nbytes: int
    owner: str


class Phase(enum.Enum):
    """Release runs one phase for all entries before it starts the next."""

    GRAPHS = "release.graphs"
    REGISTRATIONS = "release.registrations"
    IMPORTS = "release.imports"
    AGREE = "release.agree"
    EXPORTS = "release.exports"
    LOCAL = "release.local"


class Owner(Protocol):
    def forget(self, entry: "Entry") -> None:
        """Stop listing an entry that has left the ledger. It must be safe in a finaliser."""


class Step(NamedTuple):
    phase: Phase
    run: Callable[[Deadline], object]


NO_WORK = Step(Phase.LOCAL, lambda deadline: None)
"""The step of an entry that only has to leave the ledger."""


def _nothing() -> None:
    pass


next_serial = itertools.count().__next__
"""Numbers entries, scopes and checkpoints in the order of their creation."""

_live: dict[int, "Entry"] = {}
_by_subject: dict[int, "Entry"] = {}

closers: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
"""Communicators and workspaces, each with the function that shutdown calls to stop it at once."""


@attrs.define(eq=False)
class Entry:
    """A resource in the ledger, and the steps that are left to release it.

    Attributes:
        steps: In phase order. Each needs those before it, and is removed once it has run.
        ranks: The ranks that release it together; empty for a local resource.
        subject: The recorded object, or the graph's record.
        retire: Stops new use. Called when release begins, whether or not any step can run.
        cancel: Makes its kernels stop waiting for peers.
        check: Raises if the resource has failed or was cancelled.
        has_raised: Set by whoever raises that failure to the program, so ``close()`` need not.
        outlasts_checkpoints: A rollback to a checkpoint skips it, since an older graph needs it.
        on_close: Run once it has left the ledger. Like `close`, they must be safe in a finaliser.
        scope: Set by `Scope.add`, and read by ``scopes_of``.
        releasing: Held while a step runs, so a nested or concurrent ``close()`` skips the entry.
    """

    info: ResourceInfo
    steps: list[Step]
    ranks: Ranks = ()
    subject: object = None
    retire: Callable[[], None] = _nothing
    cancel: Callable[[], None] = _nothing
    check: Callable[[], None] = _nothing
    outlasts_checkpoints: bool = False
    on_close: list[Callable[[], object]] = attrs.Factory(list)
    has_raised: bool = attrs.field(default=False, init=False)
    is_cancelled: bool = attrs.field(default=False, init=False)
    serial: int = attrs.field(factory=next_serial, init=False)
    scope: Owner | None = attrs.field(default=None, init=False)
    releasing: threading.Lock = attrs.field(factory=threading.Lock, init=False)

    @property
    def is_live(self) -> bool:
        return self.serial in _live

    def open(self) -> None:
        _live[self.serial] = self
        if self.subject is not None:
            _by_subject[id(self.subject)] = self
        events.info("resource.recorded", **self.fields())

    def stop_waiting(self) -> None:
        self.is_cancelled = True
        self.cancel()

    def close(self) -> None:
        """Leave the ledger. It touches neither a device nor a peer, so a finaliser may call it."""
        if _live.pop(self.serial, None) is not None:
            if _by_subject.get(id(self.subject)) is self:
                del _by_subject[id(self.subject)]
            if self.scope is not None:
                self.scope.forget(self)
            self.steps, self.subject, self.scope, self.retire = [], None, None, _nothing
            events.info("resource.released", **self.fields())
            run_once(self.on_close)

    def fields(self) -> dict[str, object]:
        info = self.info
        return {
            "session": info.owner,
            "serial": self.serial,
            "kind": info.kind,
            "name": info.name,
            "nbytes": info.nbytes,
        }


def run_once(callbacks: list[Callable[[], object]]) -> None:
    for callback in callbacks:
        callback()
    callbacks.clear()


def entry_of(subject: object) -> Entry | None:
    return _by_subject.get(id(subject))


def live_entries() -> list[Entry]:
    return list(_live.copy().values())  # a finaliser may close an entry at any time


def live_resources() -> list[ResourceInfo]:
    """Return every ledger entry in this process that is not yet released, oldest first."""
    return [entry.info for entry in live_entries()]
