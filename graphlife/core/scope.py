"""`Scope`, the inside of a ``CaptureSession``: what it owns, and how it votes and aborts.

Devices, communicators and hooks work with this. `graphlife.core.transaction` ends it.
"""

import collections
import contextlib
import contextvars
import enum
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

import attrs

from graphlife.core import collector
from graphlife.core.attachments import Attachments
from graphlife.core.consensus.manifest import Manifest, Ranks
from graphlife.core.consensus.sequence import Abort, Agreed, Path, VoteSequence
from graphlife.core.consensus.store_group import StoreGroup
from graphlife.core.deadline import GRACE, Deadline
from graphlife.core.device import Device
from graphlife.core.errors import (
    CaptureAborted,
    ChannelBroken,
    DeadlineExceeded,
    UsageError,
)
from graphlife.core.generators import RandomState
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

Hooks = Sequence[Hook["Scope"]]

innermost = contextvars.ContextVar["Scope | None"]("graphlife_scope", default=None)

roots: "weakref.WeakSet[Scope]" = weakref.WeakSet()
"""The outermost scopes. If the program drops a session, its live entries keep its scope alive."""

_entries_lock = threading.RLock()  # any thread can drop a graph, and so can a finaliser


def current_scope() -> "Scope | None":
    """Return the innermost open scope. A copied context may still name one that has ended."""
    scope = innermost.get()
    while scope is not None and scope.state is not State.OPEN:
        scope = scope.parent
    return scope


class Scope:
    """A node in the tree of nested sessions.

    Attributes:
        abort: Why it can no longer commit, or None.
        attached: The hooks' own data about this scope. It is dropped when the scope is released.
        capture: The graph that is being captured now.
        channel_bytes: The bytes of all the channels that it has ever opened.
        check: Whether its steps are checked against eager.
        devices: Its device, and those of the scopes that have been inside it.
        entries: The live entries by serial, those of nested scopes included.
        graph_count: How many graphs it has captured, whether or not their makers still have them.
        graphs: Its own live graphs by label.
        is_abort_posted: Whether the store already has that abort, for the peers to read.
        is_attempting: Whether an `Attempt` runs in it, which commits or rolls back on its own.
        is_watch: Whether `watch` made it, for graphs that are captured outside any session.
        manifest: What it has done, in order. The ranks compare it when they vote.
        name_counts: How many external graphs have been given each name.
        on_rollback: Restores the current stream and the random state.
        shared_entries: Those of ``entries`` that ranks release together, which are channels.
        reserved_labels: Those of the graphs that it may capture later.
        reports_losses: Whether a buffer that loses its contents in a pause is a finding.
        settings: Values that must be equal at the commit, on all ranks that have them.
        wakeups: How often it has been resumed.
        while_open: Contexts that are left when it commits or rolls back.
    """

    def __init__(
        self,
        name: str,
        sequence: VoteSequence,
        device: Device,
        timeout: float,
        hooks: Hooks,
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
        self.audit = self.check = Mode.OFF
        self.wakeups = 0
        self.is_disposable = False
        self.is_attempting = False
        self.is_watch = False
        self.reports_losses = True
        self.children: dict[Scope, None] = {}
        self.devices = {device}
        self.entries: dict[int, Entry] = {}
        self.shared_entries: dict[Entry, None] = {}
        self.channel_bytes = 0
        self.graphs: dict[str, GraphRecord] = {}
        self.reserved_labels: set[str] = set()
        self.graph_count = 0
        self.name_counts: collections.Counter[str] = collections.Counter()
        self.manifest = Manifest()
        self.settings: dict[str, str] = {}
        self.attached = Attachments()
        self.capture: GraphRecord | None = None
        self.abort: Abort | None = None
        self.is_abort_posted = False
        self.while_open = contextlib.ExitStack()
        self.on_rollback: list[Callable[[], None]] = []
        self.random_state: RandomState | None = None
        self._has_collected = False
        if parent is None:
            roots.add(self)
        else:
            parent.children[self] = None
            for outer in parent.lineage():
                outer.devices.add(device)

    @classmethod
    def outermost(
        cls, name: str, group: StoreGroup, device: Device, timeout: float, hooks: Hooks = ()
    ) -> Self:
        sequence = VoteSequence(group, tuple(sorted(group.ranks)), group.next_key(name))
        return cls(name, sequence, device, timeout, hooks)

    @property
    def ranks(self) -> Ranks:
        return self.sequence.ranks

    @property
    def root(self) -> "Scope":
        return self if self.parent is None else self.parent.root

    @property
    def open_child(self) -> "Scope | None":
        """Only the newest can be open, since no other is opened beside an open one."""
        newest = next(reversed(self.children), None)
        return newest if newest is not None and newest.state is State.OPEN else None

    def lineage(self) -> Iterator["Scope"]:
        """Yield this scope, then those around it."""
        yield self
        if self.parent is not None:
            yield from self.parent.lineage()

    def tree(self) -> Iterator["Scope"]:
        """Yield this scope, then those inside it."""
        yield self
        for child in self.children:
            yield from child.tree()

    def live_entries(self) -> list[Entry]:
        return [entry for _, entry in sorted(self.entries.copy().items())]

    def entries_since(self, serial: int) -> list[Entry]:
        """Return the live entries that are newer than ``serial``, without visiting the others."""
        with _entries_lock, collector.paused():
            newer = sorted(itertools.takewhile(serial.__lt__, reversed(self.entries)))
            return [self.entries[each] for each in newer]

    def has_label(self, label: str) -> bool:
        return label in self.graphs or label in self.reserved_labels

    def graphs_since(self, serial: int) -> list[GraphRecord]:
        """Return the live graphs that are newer than ``serial``, nested scopes included."""
        subjects = (entry.subject for entry in self.entries_since(serial))
        return [each for each in subjects if isinstance(each, GraphRecord)]

    def live_graphs(self) -> list[GraphRecord]:
        """Return its own graphs that are not released, without those of nested scopes."""
        return list(self.graphs.copy().values())

    def add(self, entry: Entry) -> None:
        entry.scope = self
        self.channel_bytes += entry.info.nbytes if entry.ranks else 0
        with _entries_lock:
            for scope in self.lineage():
                scope.entries[entry.serial] = entry
                if entry.ranks:
                    scope.shared_entries[entry] = None
        entry.open()

    def forget(self, entry: Entry) -> None:
        if isinstance(entry.subject, GraphRecord):
            self.graphs.pop(entry.subject.label, None)
        with _entries_lock:
            for scope in self.lineage():
                del scope.entries[entry.serial]
                scope.shared_entries.pop(entry, None)

    def save_random_state(self) -> RandomState:
        return RandomState(self.device.generators(), has_peers=len(self.ranks) > 1)

    def require_open(self, action: str) -> None:
        if self.state is not State.OPEN:
            raise UsageError(
                f"cannot {action}: {self.name!r} is {self.state}. Use an open CaptureSession."
            )

    def require_no_capture(self, action: str) -> None:
        running = (scope.capture for scope in (self, current_scope()) if scope and scope.capture)
        if (capture := next(running, None)) or self.device.is_capturing():
            which = f"graph {capture.label!r}" if capture else "a graph"
            raise UsageError(
                f"cannot {action} in {self.name!r} while {which} is being captured. "
                "Do it before or after that capture."
            )

    def require_idle(self, action: str) -> None:
        """Refuse ``action`` unless this is the caller's innermost scope, and no capture runs."""
        self.require_open(action)
        if current_scope() is not self or self.open_child is not None:
            raise UsageError(
                f"cannot {action}: {self.name!r} is not the innermost open CaptureSession here. "
                "Use the innermost one, from the thread or task that opened it."
            )
        self.require_no_capture(action)

    def collect_garbage_once(self) -> None:
        """Collect before a transaction's first graph only. It is too slow to do for each."""
        if not self.root._has_collected:
            self.root._has_collected = True
            self.device.collect_garbage()

    def wait_for_device(self) -> None:
        """Wait for the work issued so far. Raise if it hangs, or if a collective in it failed."""
        shared = list(self.shared_entries)
        if not self._is_idle_within(Deadline(self.timeout)):
            # Cancel our kernels. If one of them hung, it then reports which peer it waited for.
            for entry in shared:
                entry.stop_waiting()
            self.device.synchronize(Deadline(GRACE))
        for entry in shared:
            entry.check()

    @shielded
    def agree(
        self, purpose: str, payload: object = None, *, ranks: Ranks = (), compare: bool = True
    ) -> Agreed:
        """Vote with ``ranks`` (by default all). On an abort, fail and raise `CaptureAborted`."""
        self.raise_if_failed()
        sequence = self.sequence.among(ranks or self.ranks)
        items, settings = (self.manifest, self.settings) if compare else (Manifest(), None)
        deadline = Deadline(self.timeout)
        outcome = sequence.agree(self.path, purpose, payload, items, deadline, settings)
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
                self.abort = Abort(self.path, error.rank, error._reason, (), error.error_type)
            elif isinstance(error, ChannelBroken) and error.rank is not None:
                reason = f"on rank {rank}, {str(error.args[0]).rstrip('.')}"
                timed_out = (error.rank,) if error._timed_out else ()
                self.abort = Abort(self.path, error.rank, reason, timed_out)
            else:
                self.abort = Abort.raised(self.path, rank, error)
        return self.abort

    def broadcast_abort(self, error: BaseException) -> Abort:
        """Tell the peers of ``error``. Return the first abort, which may be another rank's."""
        abort = self.mark_failed(error)
        if not self.is_abort_posted:
            abort = self.sequence.post_abort(attrs.evolve(abort, path=self.path))
            self._propagate_abort(abort, self.sequence)
        return abort

    def raise_if_failed(self) -> None:
        if self.abort is not None:
            raise self.aborted(self.abort)

    def aborted(self, abort: Abort) -> CaptureAborted:
        what = f"a capture in {self.name!r}" if self.is_attempting else repr(self.name)
        message = f"{what} is rolled back: {abort.reason}"
        error = CaptureAborted(message, abort.rank, abort.error_type)
        error._reason = abort.reason
        return error

    def _is_idle_within(self, deadline: Deadline) -> bool:
        """Wait for the device. Poll for an abort too, as a collective may await a failed peer."""
        while True:
            try:
                self.device.synchronize(Deadline(min(GRACE, deadline.remaining)))
                return True
            except DeadlineExceeded:
                if not deadline.remaining:
                    return False
            if self.state is State.OPEN and (abort := self.sequence.peek_abort(self.path)):
                self.abort = abort
                raise self.aborted(abort)

    def _propagate_abort(self, abort: Abort, sequence: VoteSequence) -> None:
        """Fail every scope that ``abort`` covers. The failed peer votes in none of them again."""
        for scope in self.lineage():
            if scope.sequence is sequence and abort.covers(scope.path):
                scope.abort, scope.is_abort_posted = abort, True


def scopes_of(entries: Iterable[Entry]) -> list[Scope]:
    """Return the scopes that own these entries, each once. A released entry has none."""
    return list(dict.fromkeys(s for entry in entries if isinstance(s := entry.scope, Scope)))
