"""How a committed owner goes to sleep and wakes: on all ranks, or on none."""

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


class _Change(NamedTuple):
    verb: str
    purpose: str
    otherwise: str
    starts_call: bool = True


_SUSPEND = _Change("suspend", "the suspension", "is not suspended")
_RESUME = _Change("resume", "the resumption", "stays suspended")
_REGISTER = _RESUME._replace(purpose="the end of the resumption", starts_call=False)


@attrs.frozen
class Suspension:
    """What one ``suspend()`` did. It is attached to the outermost of its scopes.

    Attributes:
        memory: One state for all GPUs, or none, since the CPU's memory cannot be paused.
        barred: Closing it lets the graphs replay again.
    """

    scopes: list[Scope]
    memory: list["SleepState"]
    barred: contextlib.ExitStack


def suspend(*scopes: Scope) -> None:
    """All or none of them, by one vote. They must have the same ranks."""
    for scope in scopes:
        _require_committed(scope, _SUSPEND)
    with contextlib.ExitStack() as undo:
        with _deciding(scopes, _SUSPEND):
            prepared = [_prepare(scope, undo) for scope in scopes]
        undo.pop_all()
    for new in filter(None, prepared):
        new.scopes[0].attached[Suspension] = new
        _move(new.scopes, State.COMMITTED, State.SUSPENDED, "session.suspended")
    for memory in _memory_of(_suspensions(scopes)):
        memory.begin()


def resume(*scopes: Scope) -> None:
    """All or none of them, as for `suspend`."""
    for scope in scopes:
        _require_committed(scope, _RESUME)
        if scope.parent is not None and scope.parent.state is State.SUSPENDED:
            raise UsageError(
                f"cannot resume {scope.name!r} while {scope.parent.name!r} around it is "
                "suspended. Resume that."
            )
    suspensions = _suspensions(scopes)  # with none, this rank still votes: a subgroup may have some
    with _deciding(scopes, _RESUME) as manifest:
        for scope in scopes:
            faults.reach("resume")
            _wait_for_devices(scope)
        for memory in _memory_of(suspensions):
            manifest += memory.restore()
    with contextlib.ExitStack() as undo:
        # Registering can be collective, so no rank starts before all are awake, and after a
        # failure all start from nothing.
        with _deciding(scopes, _REGISTER):
            faults.reach("resume.register")
            for memory in _memory_of(suspensions):
                undo.callback(memory.begin)
                memory.register()
        undo.pop_all()
    for suspension in suspensions:
        suspension.barred.close()
        suspension.scopes[0].attached.pop(Suspension, None)
        _move(suspension.scopes, State.SUSPENDED, State.COMMITTED, "session.resumed")
    with contextlib.ExitStack() as ends:  # each runs, even if another raises
        for memory in reversed(_memory_of(suspensions)):
            ends.callback(memory.end)


def _prepare(scope: Scope, undo: contextlib.ExitStack) -> Suspension | None:
    faults.reach("suspend")
    awake = [inner for inner in scope.tree() if inner.state is State.COMMITTED]
    barred = undo.enter_context(contextlib.ExitStack())
    for inner in awake:
        for record in inner.live_graphs():
            refuse = functools.partial(_refuse_replay, str(record), scope.name)
            record.checks.add(refuse, first=True)
            barred.callback(record.checks.remove, refuse)
    _wait_for_devices(scope)
    if not (on_gpus := [inner for inner in awake if inner.is_cuda]):
        return Suspension(awake, [], barred) if awake else None
    from graphlife.sleep.state import SleepState  # the CPU needs none of NVIDIA's packages

    return Suspension(awake, [SleepState(on_gpus)], barred)


def _require_committed(scope: Scope, change: _Change) -> None:
    action = f"cannot {change.verb} {scope.name!r}"
    if scope.root.state is State.OPEN:
        raise UsageError(f"{action} while {scope.root.name!r} is open. Leave its with block first.")
    if scope.state not in (State.COMMITTED, State.SUSPENDED):
        raise UsageError(f"{action}: it is {scope.state}. Use a committed CaptureSession.")
    scope.require_no_capture(f"{change.verb}()")


@contextlib.contextmanager
def _deciding(scopes: Sequence[Scope], change: _Change) -> Iterator[list[Item]]:
    """Vote on whether the block went well. Unlike a commit's, a failure here ends nothing."""
    scope = scopes[0]
    lead = f"{scope.name!r} {change.otherwise}"
    manifest = [Item(f"CaptureSession {each.name!r}", scope.ranks) for each in scopes]
    try:
        try:
            yield manifest
            if (interrupt := interrupts.take()) is not None:
                raise interrupt
        except BaseException as error:
            fields = {"session": scope.name, "purpose": change.purpose, "error": summarize(error)}
            events.error("sleep.failed", f"{lead}: {summarize(error)}", **fields)
            _refuse(scope, change, error)
            raise
        if (abort := _assent(scope, change, manifest)) is not None:
            raise CaptureAborted(f"{lead}: {abort.reason}", abort.rank)
    finally:
        wait_for_readers(scope, Deadline(peer_timeout(scope)))


def _assent(scope: Scope, change: _Change, manifest: list[Item]) -> Abort | None:
    """A round that was given up without this rank may be that of a call it never made.

    To answer with it would leave this rank one call behind its peers for good, so it goes on to the
    next. If nobody comes there, it cannot tell whether they have died or it was late.
    """
    rank, deadline, has_missed = scope.store_group.rank, Deadline(scope.timeout), False
    vote = (scope.path, change.purpose, None, manifest, deadline)
    while isinstance(outcome := scope.sequence.agree(*vote), Abort):
        can_wait = change.starts_call and deadline.remaining and interrupts.held_since() is None
        if rank in outcome.absent and can_wait:
            has_missed = True
        elif has_missed and outcome.absent:
            reason = f"rank {rank} had missed its peers' last call, and then {outcome.reason}"
            return Abort(outcome.scope, None, reason)
        else:
            return outcome
    return None


def _refuse(scope: Scope, change: _Change, error: BaseException) -> None:
    """It too passes over such rounds, but leaves no veto behind for a call that is yet to come."""
    sequence, rank = scope.sequence, scope.store_group.rank
    refusal = Abort(scope.path, rank, f"rank {rank} failed with {summarize(error)}")
    deadline = Deadline(scope.timeout if isinstance(error, Exception) else GRACE)
    while rank in (late := sequence.post_abort(refusal).absent) and change.starts_call:
        if not sequence.await_any({*sequence.ranks} - {*late}, deadline):
            return


def _wait_for_devices(scope: Scope) -> None:
    for outermost in {inner.device: inner for inner in reversed(list(scope.tree()))}.values():
        outermost.wait_for_device()


def _suspensions(scopes: Sequence[Scope]) -> list[Suspension]:
    found = (inner.attached.find(Suspension) for scope in scopes for inner in scope.tree())
    return [*filter(None, found)]


def _memory_of(suspensions: list[Suspension]) -> list["SleepState"]:
    return [memory for suspension in suspensions for memory in suspension.memory]


def _move(scopes: list[Scope], old: State, new: State, event: str) -> None:
    for scope in scopes:
        if scope.state is old:  # a nested one may have been closed meanwhile
            scope.state = new
            events.info(event, session=scope.name)


def _refuse_replay(graph: str, suspended: str) -> NoReturn:
    raise StaleGraph(
        f"{graph} cannot replay: it is suspended. Resume its memory, then "
        f"call resume() of {suspended!r} on every rank."
    )
