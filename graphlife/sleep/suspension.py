"""Suspends and resumes committed sessions by a vote: on all ranks, or on none."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import attrs

from graphlife.core import events, faults, interrupts
from graphlife.core.consensus.manifest import Item
from graphlife.core.consensus.sequence import Abort
from graphlife.core.deadline import GRACE, Deadline
from graphlife.core.errors import CaptureAborted, StaleGraph, UsageError, summarize
from graphlife.core.scope import Scope, State
from graphlife.core.transaction import peer_timeout, wait_for_readers

if TYPE_CHECKING:
    from graphlife.sleep.state import SleepState


class _Vote(NamedTuple):
    verb: str
    purpose: str
    if_refused: str
    is_first: bool = True  # of the votes in its call


_SUSPEND = _Vote("suspend", "the suspension", "is not suspended")
_RESUME = _Vote("resume", "the resumption", "stays suspended")
_REGISTER = _RESUME._replace(purpose="the end of the resumption", is_first=False)


@attrs.frozen
class Suspension:
    """What one ``suspend()`` did. It is attached to the outermost of its scopes.

    Attributes:
        memory: One state for all GPUs, or none, since the CPU's memory cannot be paused.
        refusals: Closing it lets the graphs replay again.
    """

    scopes: list[Scope]
    memory: list["SleepState"]
    refusals: contextlib.ExitStack


def suspend(*scopes: Scope) -> None:
    """Suspend all of ``scopes`` or none, by one vote. They must have the same ranks."""
    for scope in scopes:
        _require_committed(scope, _SUSPEND)
    with contextlib.ExitStack() as undo:
        with _voting(scopes, _SUSPEND):
            prepared = [_prepare(scope, undo) for scope in scopes]
        undo.pop_all()
    for new in filter(None, prepared):
        new.scopes[0].attached[Suspension] = new
        _set_state(new.scopes, State.COMMITTED, State.SUSPENDED, "session.suspended")
    for memory in _memory_of(_suspensions(scopes)):
        memory.begin()


def resume(*scopes: Scope) -> None:
    """Resume all of ``scopes`` or none. They must have the same ranks."""
    for scope in scopes:
        _require_committed(scope, _RESUME)
        if scope.parent is not None and scope.parent.state is State.SUSPENDED:
            raise UsageError(
                f"cannot resume {scope.name!r} while {scope.parent.name!r} around it is "
                "suspended. Resume that."
            )
    suspensions = _suspensions(scopes)  # with none, this rank still votes: a subgroup may have some
    with _voting(scopes, _RESUME) as manifest:
        for scope in scopes:
            faults.reach("resume")
            _wait_for_devices(scope)
        for memory in _memory_of(suspensions):
            manifest += memory.restore()
    with contextlib.ExitStack() as undo:
        # Registering can be collective, so it waits for the vote above. If it fails on any rank,
        # all deregister, so that a retry makes the same calls on each.
        with _voting(scopes, _REGISTER):
            faults.reach("resume.register")
            for memory in _memory_of(suspensions):
                undo.callback(memory.begin)
                memory.register()
        undo.pop_all()
    for suspension in suspensions:
        suspension.refusals.close()
        suspension.scopes[0].attached.pop(Suspension, None)
        _set_state(suspension.scopes, State.SUSPENDED, State.COMMITTED, "session.resumed")
    with contextlib.ExitStack() as ends:  # each runs, even if another raises
        for memory in reversed(_memory_of(suspensions)):
            ends.callback(memory.end)


def _prepare(scope: Scope, undo: contextlib.ExitStack) -> Suspension | None:
    """Refuse replays and back up memory. Return None if all in ``scope`` is suspended already."""
    faults.reach("suspend")
    awake = [inner for inner in scope.tree() if inner.state is State.COMMITTED]
    refusals = undo.enter_context(contextlib.ExitStack())
    for inner in awake:
        for record in inner.live_graphs():
            refuse = functools.partial(_refuse_replay, str(record), scope.name)
            record.checks.add(refuse, first=True)
            refusals.callback(record.checks.remove, refuse)
    _wait_for_devices(scope)
    if not (on_gpus := [inner for inner in awake if inner.is_cuda]):
        return Suspension(awake, [], refusals) if awake else None
    from graphlife.sleep.state import SleepState  # the CPU needs none of NVIDIA's packages

    return Suspension(awake, [SleepState(on_gpus)], refusals)


def _require_committed(scope: Scope, vote: _Vote) -> None:
    action = f"cannot {vote.verb} {scope.name!r}"
    if scope.root.state is State.OPEN:
        raise UsageError(f"{action} while {scope.root.name!r} is open. Leave its with block first.")
    if scope.state not in (State.COMMITTED, State.SUSPENDED):
        raise UsageError(f"{action}: it is {scope.state}. Use a committed CaptureSession.")
    scope.require_no_capture(f"{vote.verb}()")


@contextlib.contextmanager
def _voting(scopes: Sequence[Scope], vote: _Vote) -> Iterator[list[Item]]:
    """Run the block, then vote on whether it succeeded. A failed vote rolls back no session."""
    scope = scopes[0]
    prefix = f"{scope.name!r} {vote.if_refused}"
    manifest = [Item(f"CaptureSession {each.name!r}", scope.ranks) for each in scopes]
    try:
        try:
            yield manifest
            if (interrupt := interrupts.take()) is not None:
                raise interrupt
        except BaseException as error:
            fields = {"session": scope.name, "purpose": vote.purpose, "error": summarize(error)}
            events.error("sleep.failed", f"{prefix}: {summarize(error)}", **fields)
            _vote_no(scope, vote, error)
            raise
        if (abort := _vote_yes(scope, vote, manifest)) is not None:
            raise CaptureAborted(f"{prefix}: {abort.reason}", abort.rank, abort.error_type)
    finally:
        wait_for_readers(scope, Deadline(peer_timeout(scope)))


def _vote_yes(scope: Scope, vote: _Vote, manifest: list[Item]) -> Abort | None:
    """Vote yes, and return the abort if there is one. Skip votes that timed out without this rank.

    Such a vote may belong to a call that this rank never made, and would leave it one call behind
    for good. If nobody comes to the next vote, the peers may be dead, or this rank was just late.
    """
    rank, deadline, has_missed = scope.store_group.rank, Deadline(scope.timeout), False
    arguments = (scope.path, vote.purpose, None, manifest, deadline)
    while isinstance(outcome := scope.sequence.agree(*arguments), Abort):
        can_wait = vote.is_first and deadline.remaining and interrupts.deferred_since() is None
        if rank in outcome.timed_out and can_wait:
            has_missed = True
        elif has_missed and outcome.timed_out:
            reason = f"rank {rank} had missed its peers' last call, and then {outcome.reason}"
            return Abort(outcome.path, None, reason)
        else:
            return outcome
    return None


def _vote_no(scope: Scope, vote: _Vote, error: BaseException) -> None:
    """Post this rank's failure, skipping votes that timed out without this rank.

    It posts to the next vote only once a peer is there, or the abort would fail a later call.
    """
    sequence, rank = scope.sequence, scope.store_group.rank
    abort = Abort.raised(scope.path, rank, error)
    deadline = Deadline(scope.timeout if isinstance(error, Exception) else GRACE)
    while rank in (late := sequence.post_abort(abort).timed_out) and vote.is_first:
        if not sequence.await_any({*sequence.ranks} - {*late}, deadline):
            return


def _wait_for_devices(scope: Scope) -> None:
    """Wait once for each device, through the outermost scope that uses it."""
    for outermost in {inner.device: inner for inner in reversed(list(scope.tree()))}.values():
        outermost.wait_for_device()


def _suspensions(scopes: Sequence[Scope]) -> list[Suspension]:
    found = (inner.attached.find(Suspension) for scope in scopes for inner in scope.tree())
    return [*filter(None, found)]


def _memory_of(suspensions: list[Suspension]) -> list["SleepState"]:
    return [memory for suspension in suspensions for memory in suspension.memory]


def _set_state(scopes: list[Scope], old: State, new: State, event: str) -> None:
    for scope in scopes:
        if scope.state is old:  # a nested one may have been closed meanwhile
            scope.state = new
            scope.wakeups += new is State.COMMITTED
            events.info(event, session=scope.name)


def _refuse_replay(graph: str, suspended: str) -> NoReturn:
    raise StaleGraph(
        f"{graph} cannot replay: it is suspended. Resume its memory, then "
        f"call resume() of {suspended!r} on every rank."
    )
