"""``CaptureSession``, the public face of a `Scope`, and the list of hooks that it hands the core.

Read ``core/capture.py`` next for a capture, and ``core/transaction.py`` for commit and rollback.
"""

import atexit
import contextlib
import os
import weakref
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, ValuesView
from contextlib import AbstractContextManager
from typing import NoReturn, Self, TypeVar

import torch
import torch.distributed as dist

from graphlife._runner import Runner
from graphlife._shutdown import at_exit
from graphlife.audit.hook import AuditHook
from graphlife.core import (
    dropped,
    events,
    health,
    interrupts,
    ledger,
    transaction,
)
from graphlife.core.capture import CaptureBlock
from graphlife.core.consensus.store_group import single_rank, store_group_of
from graphlife.core.deadline import DEFAULT_TIMEOUT, checked_timeout
from graphlife.core.errors import UsageError, checked_name
from graphlife.core.findings import Finding
from graphlife.core.graph import Graph, GraphRecord
from graphlife.core.hooks import Hook
from graphlife.core.interrupts import shielded, shielded_enter
from graphlife.core.ledger import Entry, Phase, Resource, ResourceInfo, Step
from graphlife.core.release import as_error
from graphlife.core.scope import ENDED, Scope, State, current_scope, innermost
from graphlife.core.settings import checked_mode, default_check, default_mode
from graphlife.core.sizes import Policy
from graphlife.core.transaction import Checkpoint
from graphlife.devices.hooks import ExternalGraphsHook, NvtxHook
from graphlife.devices.selection import DeviceLike, resolve
from graphlife.monitor.hook import MonitorHook
from graphlife.nccl.hooks import NcclGroupsHook, RegistrationHook
from graphlife.parity.step import Result
from graphlife.sleep import suspension
from graphlife.sleep.hook import SleepHook

_ResourceT = TypeVar("_ResourceT", bound=Resource)

HOOKS: tuple[Hook[Scope], ...] = (
    ExternalGraphsHook(),
    NvtxHook(),
    RegistrationHook(),
    NcclGroupsHook(),
    AuditHook(),
    SleepHook(),
    MonitorHook(),
)
"""All that takes part in a session besides the core, in the order in which the core calls it."""

atexit.register(at_exit, os.getpid())

_open_sessions: dict[Scope, "CaptureSession"] = {}


class _Graphs(Mapping[str, Graph]):
    """A view of a session's graphs. A loop gets a copy, as a foreign graph can end at any time."""

    def __init__(self, records: dict[str, GraphRecord]) -> None:
        self._records = records

    def __getitem__(self, label: str) -> Graph:
        return self._records[label].graph

    def __len__(self) -> int:
        return len(self._records)

    def __iter__(self) -> Iterator[str]:
        return iter(self._records.copy())

    def items(self) -> ItemsView[str, Graph]:
        return self.copy().items()

    def values(self) -> ValuesView[Graph]:
        return self.copy().values()

    def copy(self) -> dict[str, Graph]:
        return {label: record.graph for label, record in self._records.copy().items()}

    def __repr__(self) -> str:
        return repr(self.copy())


class CaptureSession:
    """A transaction around graph capture: all ranks keep everything, or all keep nothing.

    A clean exit from the ``with`` block votes and commits. An exception on any rank rolls back
    on all: that rank re-raises its own error, and its peers raise `CaptureAborted`.

    Args:
        name: The same on every rank.
        group: The ranks that decide together. A nested session inherits it, or names a group
            within it. An outermost session without one decides alone.
        device: Inherited; else the current GPU; else the CPU.
        disposable: Roll back even after a clean exit, as a memory-profiling capture wants.
        timeout: Seconds for each wait for peers or the device. Inherited; else 120.
        audit: ``"on"``, ``"strict"`` (also check before each replay) or ``"off"``. Inherited; else
            ``GRAPHLIFE_AUDIT``; else on.
        check: What a runner does with a graph that differs from its eager step: ``"on"`` runs the
            step eagerly, and ``"strict"`` raises. ``"off"`` checks nothing. Inherited; else
            ``GRAPHLIFE_CHECK``; else on.
    """

    def __init__(
        self,
        name: str,
        *,
        group: dist.ProcessGroup | None = None,
        device: DeviceLike | None = None,
        disposable: bool = False,
        timeout: float | None = None,
        audit: str | None = None,
        check: str | None = None,
    ) -> None:
        self._name = checked_name(name, "the name of a CaptureSession")
        whose = f"CaptureSession {name!r}"
        self._store_group = None if group is None else store_group_of(group, whose)
        self._device = None if device is None else resolve(device, whose)
        self._timeout = None if timeout is None else checked_timeout(timeout, whose)
        self._audit = None if audit is None else checked_mode(audit, f"the audit of {whose}")
        self._check = None if check is None else checked_mode(check, f"the check of {whose}")
        self._disposable = disposable
        self._entered: Scope | None = None
        self._outer: CaptureSession | None = None  # kept, or it would warn that it was dropped
        self._checkpoints: dict[Checkpoint, None] = {}

    @property
    def name(self) -> str:
        return self._name

    @property
    def state(self) -> State:
        """Its state. Before the ``with`` block it is ``closed``, and owns and accepts nothing."""
        return self._entered.state if self._entered else State.CLOSED

    @property
    def graphs(self) -> Mapping[str, Graph]:
        """Its own live graphs by label.

        Graphs that other code captured are ``foreign/<position>``, unless an adapter names them.
        """
        return _Graphs(self._entered.graphs if self._entered else {})

    @property
    def resources(self) -> list[ResourceInfo]:
        """The resources that it has not yet released, nested sessions included, oldest first."""
        return [entry.info for entry in self._entered.live_entries()] if self._entered else []

    @shielded_enter
    def __enter__(self) -> Self:
        if self._entered is not None:
            raise UsageError(
                f"CaptureSession {self._name!r} was entered before. Make a new one for each use."
            )
        self._outer = current_session()
        parent = current_scope()
        audit = self._audit or (parent.audit if parent else default_mode())
        check = self._check or (parent.check if parent else default_check())
        scope = self._entered = self._new_scope(parent)
        scope.audit, scope.check, scope.is_disposable = audit, check, self._disposable
        try:
            _open_sessions[scope] = self
            scope.while_open.callback(_open_sessions.pop, scope)
            transaction.begin(scope)
        except BaseException as error:
            transaction.finish(scope, error)
            raise
        return self

    @shielded
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        scope = self._scope
        try:
            if scope.state is State.OPEN:  # else an outer session ended first, and rolled it back
                transaction.finish(scope, error)
        finally:
            innermost.set(current_scope())
            self._checkpoints.clear()

    def runner(
        self,
        label: str,
        step: Callable[..., Result],
        *inputs: torch.Tensor,
        sizes: Iterable[int] | None = None,
        state: Iterable[torch.Tensor | torch.Generator] = (),
        pool: object = None,
        lazy: bool = False,
        on_error: str = "raise",
    ) -> Runner[Result]:
        """Warm up and capture ``step(*inputs)`` for each size, and return what runs it.

        Args:
            label: The same on every rank. The graphs are ``label/size``, or ``label`` if there are
                no sizes.
            step: Returns a tensor, or a nest of them. Warm-ups and checks call it too.
            inputs: The static tensors, which are cut to the size on their first dimension.
            sizes: The batch sizes. By default there is one graph, of the whole inputs.
            state: What the step changes in a way that must not happen twice, such as a counter.
                Warm-ups and checks restore it, the inputs and the default generators.
            pool: As for `capture`. By default the runner's graphs share a new one.
            lazy: Capture nothing now, and each size in the first call that needs it. Every call
                is then collective. A size for which there is no memory runs eagerly.
            on_error: With ``"skip"``, a size whose capture fails on any rank runs eagerly on all.
        """
        label = checked_name(label, "the label of a runner")
        if not isinstance(lazy, bool):
            raise UsageError(f"lazy of runner {label!r} is {lazy!r}. Pass True or False.")
        if on_error not in ("raise", "skip"):
            raise UsageError(
                f"on_error of runner {label!r} is {on_error!r}. Use 'raise' or 'skip'."
            )
        policy = Policy(lazy, on_error == "skip")
        as_current = self._as_current if lazy else contextlib.nullcontext
        return Runner(self._scope, label, step, inputs, sizes, state, pool, policy, as_current)

    def capture(self, label: str, *, pool: object = None) -> AbstractContextManager[Graph]:
        """Capture the ``with`` block's work as a graph, instead of running it.

        Args:
            label: Unique in this session, and the same on every rank.
            pool: A ``torch.cuda.graph_pool_handle()`` or ``MemPool`` to share with other graphs.
                By default the graph has a pool of its own. The CPU device ignores it.
        """
        return CaptureBlock(self._scope, checked_name(label, "the label of a graph"), pool)

    @shielded
    def record(self, resource: _ResourceT) -> _ResourceT:
        """Keep ``resource`` until rollback or close, then call its ``release()``. Returns it."""
        if not (
            isinstance(resource, Resource)
            and callable(resource.release)
            and isinstance(resource.nbytes, int)
        ):
            raise UsageError(
                f"cannot record {resource!r} in {self._name!r}. Give it kind, name, nbytes (an "
                "int) and release(), or pass a callable to defer()."
            )
        if (entry := ledger.entry_of(resource)) is not None:
            raise UsageError(
                f"{resource.kind} {resource.name!r} is already in {entry.info.owner!r}, and "
                "would be released twice. Record it once."
            )
        self._add(resource.kind, resource.name, resource.nbytes, resource.release, resource)
        return resource

    @shielded
    def defer(self, name: str, undo: Callable[[], object]) -> None:
        """Call ``undo()`` on rollback or close, once the graphs are gone, newest first."""
        if not callable(undo):
            raise UsageError(f"the undo of {name!r} is {undo!r}. Pass a callable, not its result.")
        self._add("deferred", checked_name(name, "the name of an undo"), 0, undo, None)

    @shielded
    def checkpoint(self) -> Checkpoint:
        """Return a savepoint for `rollback`."""
        scope = self._scope
        scope.require_idle("make a checkpoint")
        checkpoint = transaction.checkpoint_of(scope)
        self._checkpoints[checkpoint] = None
        events.info("checkpoint.made", session=scope.name, serial=checkpoint._serial)
        return checkpoint

    @shielded
    def rollback(self, checkpoint: Checkpoint) -> None:
        """Release all that was taken since ``checkpoint``, and stay open.

        It is collective if a channel was opened since. ``checkpoint`` stays valid; later ones end.
        """
        scope = self._scope
        scope.require_idle("roll back to a checkpoint")
        if not isinstance(checkpoint, Checkpoint) or checkpoint not in self._checkpoints:
            raise UsageError(
                f"that checkpoint is not one of {scope.name!r}, or was itself rolled back. "
                "Pass one from this CaptureSession's checkpoint()."
            )
        while next(reversed(self._checkpoints)) is not checkpoint:
            self._checkpoints.popitem()
        transaction.roll_back_to(scope, checkpoint)

    def verify(self) -> list[Finding]:
        """Return what is wrong with its graphs and their memory, nested sessions included. Local.

        If it has channels, it waits for the device and reports those that are broken.
        After a rollback, it reports the tensors that have outlived their graphs. After `resume`, it
        also reports the buffers that lost their contents and have not been written since.
        """
        if (scope := self._entered) is None:
            return []
        return health.findings(scope) + [
            each for hook in scope.hooks for each in hook.verify(scope)
        ]

    @shielded
    def suspend(self) -> None:
        """Make the graphs refuse to replay until `resume`. Call it before their memory is paused.

        Collective and repeatable. It covers nested sessions, and all ranks suspend or none does.

        Raises:
            UsageError: It is not committed, or a pause would leave NCCL a stale registration.
            CaptureAborted: Another rank refused, or timed out.
        """
        suspension.suspend(self._scope)

    @shielded
    def resume(self) -> None:
        """Let the graphs replay again, once all their memory is back. Collective and repeatable.

        Raises:
            UsageError: Some memory is still paused. All ranks stay suspended.
            CaptureAborted: Another rank refused, or timed out.
        """
        suspension.resume(self._scope)

    @shielded
    def close(self) -> None:
        """Release everything, nested sessions included. Collective and repeatable.

        Raises:
            GraphlifeError: A step failed. The state is ``broken``, and the next call retries it.
            ChannelBroken: It is closed, but a collective had failed and no call has raised that.
        """
        if self.state in ENDED:
            return
        scope = self._scope
        scope.require_no_capture("close()")
        if scope.state is State.OPEN:
            raise UsageError(
                f"cannot close {scope.name!r} while it is open. Leave its with block first; "
                "to keep nothing, raise there or pass disposable=True."
            )
        if failures := transaction.close(scope):
            raise as_error(scope.name, failures)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise UsageError(
            f"cannot copy or pickle CaptureSession {self._name!r}, since its resources can have "
            "only one owner. Share this object, or make another."
        )

    def __repr__(self) -> str:
        count = len(self._entered.entries) if self._entered else 0
        return f"<CaptureSession {self._name!r} {self.state}, {count} resources>"

    @property
    def _scope(self) -> Scope:
        if self._entered is None:
            raise UsageError(f"CaptureSession {self._name!r} is not open. Use it in a with block.")
        return self._entered

    @contextlib.contextmanager
    def _as_current(self) -> Iterator[None]:
        """Have `current_session` find it while a late capture has its scope open again."""
        is_listed = self._scope in _open_sessions
        _open_sessions[self._scope] = self
        try:
            yield
        finally:
            if not is_listed:
                del _open_sessions[self._scope]

    def _new_scope(self, parent: Scope | None) -> Scope:
        name = self._name
        if parent is None:
            device = self._device or resolve(None, f"CaptureSession {name!r}")
            if device.is_capturing():
                raise UsageError(
                    f"cannot open {name!r} while a graph is being captured. "
                    "Open it around that capture."
                )
            timeout = self._timeout or DEFAULT_TIMEOUT
            store_group = self._store_group or single_rank()
            scope = Scope.outermost(name, store_group, device, timeout, HOOKS)
            weakref.finalize(self, _warn_if_unclosed, scope)
            return scope

        parent.require_idle(f"open {name!r}")
        ranks = tuple(sorted(self._store_group.ranks)) if self._store_group else parent.ranks
        if not set(ranks) <= set(parent.ranks):
            raise UsageError(
                f"the group of {name!r} has ranks {list(ranks)}, but {parent.name!r} around it has "
                f"only {list(parent.ranks)}, so they could not roll back together. Give the outer "
                "CaptureSession a group that holds them all."
            )
        parent.raise_if_failed()
        device, timeout = self._device or parent.device, self._timeout or parent.timeout
        return Scope(name, parent.sequence.among(ranks), device, timeout, parent.hooks, parent)

    def _add(
        self, kind: str, name: str, nbytes: int, undo: Callable[[], object], subject: object
    ) -> None:
        scope = self._scope
        scope.require_open(f"record {kind} {name!r}")
        info = ResourceInfo(str(kind), str(name), nbytes, scope.name)
        step = Step(Phase.LOCAL, lambda deadline: interrupts.run_user_code(undo))
        scope.add(Entry(info, [step], subject=subject))


def current_session() -> CaptureSession | None:
    """Return the innermost open ``CaptureSession`` of this thread or task."""
    scope = current_scope()
    return _open_sessions.get(scope) if scope else None


def _warn_if_unclosed(scope: Scope) -> None:
    if count := len(scope.entries):
        events.info("session.dropped", session=scope.name)
        dropped.warn_once(
            "CaptureSession",
            f"CaptureSession {scope.name!r} was dropped on rank {scope.store_group.rank} with "
            f"{count} resources, which stay allocated. Call close() on every rank.",
        )
