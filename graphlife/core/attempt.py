"""`Attempt`: the capture of one size, as a small transaction inside a scope.

The scope may be open or committed. It is open while the attempt runs, so the new graphs share its
channels, workspaces and retained tensors, and later sleep and close with the rest. A failure rolls
back only what the attempt took. The ranks then vote again, on whether all of them can go on.
"""

import contextlib
import traceback
from collections.abc import Callable, Collection
from typing import Self, TypeVar

from graphlife.core import capture, events, faults, generators, interrupts, transaction
from graphlife.core.consensus.manifest import Manifest
from graphlife.core.consensus.sequence import Abort, VoteSequence
from graphlife.core.deadline import Deadline
from graphlife.core.errors import CaptureAborted, DeviceLost, GraphlifeError, summarize
from graphlife.core.generators import RandomState
from graphlife.core.interrupts import shielded, shielded_enter
from graphlife.core.ledger import Entry, Phase, ResourceInfo, Step, next_serial
from graphlife.core.scope import Scope, State, current_scope, innermost

_T = TypeVar("_T")

Failure = tuple[BaseException, Abort]
"""This rank's exception, and the abort that all ranks have read."""


class Attempt:
    """Its ``with`` block raises only if the ranks cannot go on, or if ``settle`` does.

    Args:
        key: The store key of its votes, which all ranks must share.
        unblock: Runs first after a failure. It may end a hung device's work, and then raises.
        is_skipped: Whether the program will never see the error of this abort.
        settle: Gets the failure, or None after a commit. No interrupt comes between the two.

    Attributes:
        undo: Unwound after a failure, so that the caller lets go of what it has captured.
    """

    def __init__(
        self,
        scope: Scope,
        label: str,
        key: str,
        unblock: Callable[[Scope], None],
        is_skipped: Callable[[Abort], bool],
        settle: Callable[[Failure | None], None],
    ) -> None:
        self.undo = contextlib.ExitStack()
        self._scope, self._label, self._key = scope, label, key
        self._unblock, self._is_skipped, self._settle = unblock, is_skipped, settle
        self._is_late = scope.state is State.COMMITTED
        self._outer = None if self._is_late or len(scope.ranks) == 1 else scope.sequence
        self._serial, self._graph_count = next_serial(), scope.graph_count
        self._restore = contextlib.ExitStack()
        self._restore_stream = scope.device.save_stream()
        self._has_met = False

    @shielded_enter
    def __enter__(self) -> Self:
        scope, restore = self._scope, self._restore
        events.info("size.started", session=scope.name, graph=self._label, late=self._is_late)
        for field in ("state", "sequence", "manifest", "is_attempting"):
            restore.callback(setattr, scope, field, getattr(scope, field))
        restore.callback(innermost.set, innermost.get())
        scope.state, scope.manifest, scope.is_attempting = State.OPEN, Manifest(), True
        self._start_votes("capture")
        innermost.set(scope)
        if self._is_late:
            restore.callback(scope.while_open.close)
        return self

    def meet(self) -> None:
        """Enter the hooks, and make sure that all ranks are at this size. Call it first."""
        scope, restore = self._scope, self._restore
        restore.enter_context(generators.counting_threads())
        random_state = RandomState(scope.device.generators(), has_peers=False)
        restore.callback(random_state.take_back_own_draws)
        restore.enter_context(interrupts.wrapping_handlers())
        for hook in scope.hooks:
            restore.enter_context(hook.while_open(scope))
        faults.reach("size.begin")
        scope.wait_for_device()
        scope.agree(f"the capture of {self._label!r}")
        self._has_met = True

    @shielded
    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        try:
            with self._restore:
                error = error or interrupts.take() or self._vote()
                failure = None if error is None else (error, self._recover(error))
        except BaseException as fatal:
            self._give_up(fatal)
            raise
        finally:
            if self._is_late:
                seconds = transaction.peer_timeout(self._scope)
                transaction.wait_for_readers(self._scope, Deadline(seconds))
        self._settle(failure)
        return True

    def _start_votes(self, name: str) -> None:
        """Vote apart from the scope's own sequence, in which an abort would end the whole scope."""
        scope, key = self._scope, f"{self._key}/{name}"
        scope.sequence = VoteSequence(scope.store_group, scope.ranks, key, self._outer)
        scope.abort, scope.is_abort_posted = None, False

    def _vote(self) -> BaseException | None:
        scope = self._scope
        try:
            scope.wait_for_device()
            graphs = scope.graphs_since(self._serial)
            for hook in scope.hooks:
                hook.before_commit(scope, graphs)
            faults.reach("vote")
            scope.agree(f"the commit of {self._label!r}")
        except BaseException as error:  # noqa: BLE001 - `settle` gets it after the rollback
            return error
        return None

    def _recover(self, error: BaseException) -> Abort:
        """Roll back, and return the first abort once all ranks are known to have done so."""
        scope = self._scope
        if not isinstance(error, CaptureAborted):
            trace = "".join(traceback.format_exception(error))
            fields = {"session": scope.name, "graph": self._label, "error": summarize(error)}
            events.info("size.failed", trace=trace, **fields)
        abort = scope.broadcast_abort(error)
        try:
            try:
                self._roll_back(error, isinstance(error, Exception) and self._is_skipped(abort))
            finally:
                self._start_votes("recovery")
            if not isinstance(error, Exception):
                raise error
            if not self._has_met and abort.error_type is None:  # a rank is absent, or elsewhere
                raise scope.aborted(abort)
            faults.reach("size.recover")
            scope.wait_for_device()  # which also checks the channels that stay
            scope.agree(f"the rollback of {self._label!r}", compare=False)
        except BaseException as fatal:
            scope.broadcast_abort(fatal)
            raise
        return abort

    def _roll_back(self, error: BaseException, is_skipped: bool) -> None:
        scope = self._scope
        if scope.capture is not None:
            capture.discard(scope, scope.capture, error)
        self._restore_stream()
        for entry in scope.entries_since(self._serial):
            entry.stop_waiting()
        self._unblock(scope)

        def let_go(deadline: Deadline) -> None:
            self.undo.close()
            _drop_locals(error, and_frames=is_skipped)

        # Only after the graphs' reset, which is guarded. If torch reset a dropped graph by itself,
        # it would free cuBLAS's scratch under the graphs that stay.
        info = ResourceInfo("deferred", f"the rest of {self._label}", 0, scope.name)
        scope.add(Entry(info, [Step(Phase.LOCAL, let_go)]))
        failures = transaction.release_since(scope, self._serial, transaction.peer_timeout(scope))
        scope.graph_count = self._graph_count
        scope.name_counts.pop(self._label, None)
        for failure in failures:
            if isinstance(failure.error, DeviceLost) or not isinstance(failure.error, Exception):
                raise failure.error from error
        if failures:
            raise GraphlifeError(
                f"the failed capture of {self._label!r} in {scope.name!r} could not be undone "
                f"({failures[0]}). Restart all ranks."
            ) from error

    def _give_up(self, fatal: BaseException) -> None:
        """Keep the scope from committing or from serving, as its ranks may be out of step."""
        scope = self._scope
        scope.abort, scope.is_abort_posted = None, False
        if self._is_late:
            scope.state = State.BROKEN
            transaction.log_failure(scope, fatal)
            events.info("session.broken", session=scope.name)
        else:
            scope.mark_failed(fatal)


def warming_up() -> Scope | None:
    """Return the scope of the running attempt, unless a graph is being captured."""
    scope = current_scope()
    return scope if scope is not None and scope.is_attempting and scope.capture is None else None


@shielded
def meet_before(scope: Scope, ranks: Collection[int], launch: Callable[[], _T]) -> _T:
    """Vote, and then launch a collective. A rank that enters one alone cannot be called back.

    Nothing may fail between the two, so allocate the collective's memory first.
    """
    if len(among := tuple(rank for rank in scope.ranks if rank in ranks)) > 1:
        scope.agree("a collective of the warm-up", ranks=among, compare=False)
    return launch()


def _drop_locals(error: BaseException, *, and_frames: bool) -> None:
    """Free the tensors that the tracebacks of ``error`` and of its causes hold.

    A cleared frame still has its function, and so its closure. SGLang's has the whole batch.
    """
    seen: list[BaseException] = []
    pending: list[BaseException | None] = [error]
    while pending:
        if (each := pending.pop()) is not None and not any(each is other for other in seen):
            seen.append(each)
            traceback.clear_frames(each.__traceback__)
            if and_frames and (first := each.__traceback__):
                first.tb_next = each.__traceback__ = None  # the `with` statement has the first
            pending += each.__cause__, each.__context__
