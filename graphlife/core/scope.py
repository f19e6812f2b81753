"""What one ``CaptureSession`` owns, and its voice among the ranks.

This is the side that devices and communicators talk to. `graphlife.core.transaction` ends it.
"""

import collections
import contextlib
import contextvars
import enum
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

import attrs

from graphlife.core.attachments import Attachments
from graphlife.core.consensus.manifest import Item, Ranks
from graphlife.core.consensus.sequence import Abort, Agreed, Path, VoteSequence
from graphlife.core.consensus.store_group import StoreGroup
from graphlife.core.deadline import GRACE, Deadline
from graphlife.core.device import Device
from graphlife.core.errors import (
    CaptureAborted,
    ChannelBroken,
    DeadlineExceeded,
    UsageError,
    summarize,
)
from graphlife.core.graph import GraphRecord
from graphlife.core.hooks import Hook
from graphlife.core.interrupts import shielded
from graphlife.core.ledger import Entry, next_serial
from graphlife.core.settings import Mode


class State(enum.StrEnum):
    """Where a ``CaptureSession`` is in its life."""

    OPEN = "open"
    COMMITTED = "committed"
    ROLLED_BACK = "rolled_back"
    SUSPENDED = "suspended"
    CLOSED = "closed"
    BROKEN = "broken"


ENDED = (State.CLOSED, State.ROLLED_BACK)
"""The states in which nothing is left to release."""

innermost: contextvars.ContextVar["Scope | None"] = contextvars.ContextVar(
    "graphlife_owner", default=None
)


roots: "weakref.WeakSet[Scope]" = weakref.WeakSet()
"""The outermost owners. One that the program has dropped is kept by its live entries."""


def current_scope() -> "Scope | None":
    """The innermost open owner. A copied context can outlive the one that it names."""
    scope = innermost.get()
    while scope is not None and scope.state is not State.OPEN:
        scope = scope.parent
    return scope


class Scope:
    """A node in the tree of nested transactions.

    Attributes:
        attached: The hooks' own data about this scope. It is dropped when the scope is released.
        capture: The graph that is being captured now.
        abort: Why it can no longer commit, if so.
        is_announced: Whether the peers' rounds already hold that abort.
        is_watch: Whether it stands in for a ``CaptureSession`` that the program never opened.
        name_counts: How many foreign graphs have been given each name.
        reports_losses: Whether buffers that a pause empties are findings.
        settings: What must be equal at its commit, on the ranks that have it.
        while_open: Undoes what is in force only until it commits or rolls back.
    """

    def __init__(
        self,
        name: str,
        sequence: VoteSequence,
        device: Device,
        timeout: float,
        hooks: "Sequence[Hook[Scope]]",
        parent: Self | None = None,
    ) -> None:
        self.path: Path = (*parent.path, name) if parent else (name,)
        self.name = "/".join(self.path)
        self.serial = next_serial()
        self.sequence = sequence
        self.store_group = sequence.store_group
        self.device = device
        self.is_cuda = device.name.type == "cuda"
        self.timeout = timeout
        self.hooks = hooks
        self.parent = parent
        self.state = State.OPEN
        self.audit = Mode.OFF
        self.is_disposable = False
        self.is_watch = False
        self.reports_losses = True
        self.children: list[Scope] = []
        self.entries: list[Entry] = []
        self.graphs: dict[str, GraphRecord] = {}
        self.name_counts: collections.Counter[str] = collections.Counter()
        self.manifest: list[Item] = []
        self.settings: dict[str, str] = {}
        self.attached = Attachments()
        self.capture: GraphRecord | None = None
        self.abort: Abort | None = None
        self.is_broadcast = False
        self.while_open = contextlib.ExitStack()
        self.restore: list[Callable[[], None]] = []
        self._shared: list[Entry] = []
        self._has_collected = False
        if parent is None:
            roots.add(self)

    @classmethod
    def outermost(
        cls,
        name: str,
        group: StoreGroup,
        device: Device,
        timeout: float,
        hooks: "Sequence[Hook[Scope]]" = (),
    ) -> Self:
        sequence = VoteSequence(group, tuple(sorted(group.ranks)), group.next_key(name))
        return cls(name, sequence, device, timeout, hooks)

    @property
    def ranks(self) -> Ranks:
        return self.sequence.ranks

    @property
    def root(self) -> "Scope":
        return self if self.parent is None else self.parent.root

    def lineage(self) -> Iterator["Scope"]:
        """This owner, then those around it."""
        yield self
        if self.parent is not None:
            yield from self.parent.lineage()

    def tree(self) -> Iterator["Scope"]:
        """This owner, then those inside it."""
        yield self
        for child in self.children:
            yield from child.tree()

    def live_entries(self) -> list[Entry]:
        entries = (entry for scope in self.tree() for entry in scope.entries if entry.is_live)
        return sorted(entries, key=lambda entry: entry.serial)

    def live_graphs(self) -> list[GraphRecord]:
        """Return its own graphs that are not released, without those of nested scopes."""
        return [record for record in list(self.graphs.values()) if record.is_live]

    def add(self, entry: Entry) -> None:
        self.entries.append(entry)
        entry.scope = self
        if entry.ranks:
            self._shared.append(entry)
        entry.open()

    def channel_bytes(self) -> int:
        """Return the bytes of all the channels that it has ever opened."""
        return sum(entry.info.nbytes for entry in self._shared)

    def forget_released(self) -> None:
        self.entries = [entry for entry in self.entries if entry.is_live]

    def require_open(self, action: str) -> None:
        if self.state is not State.OPEN:
            raise UsageError(
                f"cannot {action}: {self.name!r} is {self.state}. Use an open CaptureSession."
            )

    def require_no_capture(self, action: str) -> None:
        running = (o.capture for o in (self, current_scope()) if o and o.capture)
        if (capture := next(running, None)) or self.device.is_capturing():
            which = f"graph {capture.label!r}" if capture else "a graph"
            raise UsageError(
                f"cannot {action} in {self.name!r} while {which} is being captured. "
                "Do it before or after that capture."
            )

    def require_idle(self, action: str) -> None:
        """Refuse ``action`` unless this is the caller's innermost owner, between captures."""
        self.require_open(action)
        if current_scope() is not self or any(c.state is State.OPEN for c in self.children):
            raise UsageError(
                f"cannot {action}: {self.name!r} is not the innermost open CaptureSession here. "
                "Use the innermost one, from the thread or task that opened it."
            )
        self.require_no_capture(action)

    def collect_once(self) -> None:
        """Free dead cycles before a transaction's first graph. It is too slow to do for each."""
        if not self.root._has_collected:
            self.root._has_collected = True
            self.device.collect_garbage()

    def wait_for_device(self) -> None:
        """Wait for the work issued so far. Raise if a collective in it gave up, or cannot end."""
        shared = [entry for scope in self.tree() for entry in scope._shared if entry.is_live]
        if not self._is_idle_within(Deadline(self.timeout)):
            # If a kernel of ours is the cause, stopping it tells which peer it waited for.
            for entry in shared:
                entry.cancel()
            self.device.synchronize(Deadline(GRACE))
        for entry in shared:
            entry.check()

    @shielded
    def agree(
        self,
        purpose: str,
        payload: object = None,
        *,
        ranks: Ranks | None = None,
        compare: bool = True,
    ) -> Agreed:
        """Meet ``ranks`` (by default all), or raise `CaptureAborted` and never commit."""
        self.raise_if_failed()
        sequence = self.sequence.among(ranks or self.ranks)
        items, settings = (self.manifest, self.settings) if compare else ([], None)
        outcome = sequence.agree(
            self.path, purpose, payload, items, Deadline(self.timeout), settings
        )
        if isinstance(outcome, Agreed):
            return outcome
        self.abort = outcome
        self._propagate_abort(outcome, sequence)
        raise self.aborted(outcome)

    def mark_failed(self, error: BaseException) -> Abort:
        """Rule out a commit, even if the caller goes on to catch ``error``."""
        if self.abort is None:
            rank = self.store_group.rank
            if isinstance(error, CaptureAborted):
                self.abort = Abort(self.path, error.rank, error._reason)
            elif isinstance(error, ChannelBroken) and error.rank is not None:
                reason = f"on rank {rank}, {str(error.args[0]).rstrip('.')}"
                absent = (error.rank,) if error._is_overdue else ()
                self.abort = Abort(self.path, error.rank, reason, absent)
            else:
                self.abort = Abort(self.path, rank, f"rank {rank} failed with {summarize(error)}")
        return self.abort

    def broadcast_abort(self, error: BaseException) -> Abort:
        """Tell the peers of ``error``. Returns the first failure, which may be another rank's."""
        abort = self.mark_failed(error)
        if not self.is_broadcast:
            abort = self.sequence.post_abort(attrs.evolve(abort, scope=self.path))
            self._propagate_abort(abort, self.sequence)
        return abort

    def raise_if_failed(self) -> None:
        if self.abort is not None:
            raise self.aborted(self.abort)

    def aborted(self, abort: Abort) -> CaptureAborted:
        error = CaptureAborted(f"{self.name!r} is rolled back: {abort.reason}", abort.rank)
        error._reason = abort.reason
        return error

    def _is_idle_within(self, deadline: Deadline) -> bool:
        """The engine's own collective may be waiting for a peer that has failed and said so."""
        while True:
            try:
                self.device.synchronize(Deadline(min(GRACE, deadline.remaining)))
            except DeadlineExceeded:
                if not deadline.remaining:
                    return False
            else:
                return True
            if self.state is State.OPEN and (abort := self.sequence.abort_ahead(self.path)):
                self.abort = abort
                raise self.aborted(abort)

    def _propagate_abort(self, abort: Abort, sequence: VoteSequence) -> None:
        """A peer that failed further out has left those scopes, and votes in none of them."""
        for scope in self.lineage():
            if scope.sequence is sequence and abort.covers(scope.path):
                scope.abort, scope.is_broadcast = abort, True


def scopes_of(entries: Iterable[Entry]) -> list[Scope]:
    """Return the scopes that have these entries, each once. A released entry has none."""
    return list(dict.fromkeys(s for entry in entries if isinstance(s := entry.scope, Scope)))
