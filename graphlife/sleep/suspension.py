"""How a committed owner goes to sleep and wakes: on all ranks, or on none."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

import attrs

from graphlife.core import auditing, events, faults, interrupts
from graphlife.core.deadline import GRACE, Deadline
from graphlife.core.errors import CaptureAborted, StaleGraph, UsageError, summarize
from graphlife.core.manifest import Item
from graphlife.core.owner import Owner, State
from graphlife.core.rounds import Abort
from graphlife.core.transaction import linger, patience_of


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
    """What one ``suspend()`` did. Closing ``barred`` lets the graphs replay again."""

    owners: list[Owner]
    slumber: auditing.Slumber
    barred: contextlib.ExitStack


def suspend(*owners: Owner) -> None:
    """All or none of them, by one vote. They must have the same ranks."""
    for owner in owners:
        _require_committed(owner, _SUSPEND)
    with contextlib.ExitStack() as undo:
        with _deciding(owners, _SUSPEND):
            prepared = [_prepare(owner, undo) for owner in owners]
        undo.pop_all()
    for new in filter(None, prepared):
        new.owners[0].suspension = new
        _move(new.owners, State.COMMITTED, State.SUSPENDED, "session.suspended")
    for suspension in _suspensions(owners):
        suspension.slumber.begin()


def resume(*owners: Owner) -> None:
    """All or none of them, as for `suspend`."""
    for owner in owners:
        _require_committed(owner, _RESUME)
        if owner.parent is not None and owner.parent.state is State.SUSPENDED:
            raise UsageError(
                f"cannot resume {owner.name!r} while {owner.parent.name!r} around it is "
                "suspended. Resume that."
            )
    suspensions = _suspensions(owners)  # with none, this rank still votes: a subgroup may have some
    with _deciding(owners, _RESUME) as manifest:
        for owner in owners:
            faults.reach("resume")
            _wait_for_devices(owner)
        for suspension in suspensions:
            manifest += suspension.slumber.restore()
    with contextlib.ExitStack() as undo:
        # Registering can be collective, so no rank starts before all are awake, and after a
        # failure all start from nothing.
        with _deciding(owners, _REGISTER):
            faults.reach("resume.register")
            for suspension in suspensions:
                undo.callback(suspension.slumber.begin)
                suspension.slumber.register()
        undo.pop_all()
    for suspension in suspensions:
        suspension.barred.close()
        suspension.owners[0].suspension = None
        _move(suspension.owners, State.SUSPENDED, State.COMMITTED, "session.resumed")
    with contextlib.ExitStack() as ends:  # each runs, even if another raises
        for suspension in reversed(suspensions):
            ends.callback(suspension.slumber.end)


def _prepare(owner: Owner, undo: contextlib.ExitStack) -> Suspension | None:
    faults.reach("suspend")
    awake = [inner for inner in owner.tree() if inner.state is State.COMMITTED]
    barred = undo.enter_context(contextlib.ExitStack())
    for inner in awake:
        for label, (graph, _) in inner.graphs.items():
            refuse = functools.partial(_refuse_replay, label, inner.name, owner.name)
            barred.enter_context(graph._checking(refuse))
    _wait_for_devices(owner)
    return Suspension(awake, auditing.auditor.slumber(awake), barred) if awake else None


def _require_committed(owner: Owner, change: _Change) -> None:
    action = f"cannot {change.verb} {owner.name!r}"
    if owner.root.state is State.OPEN:
        raise UsageError(f"{action} while {owner.root.name!r} is open. Leave its with block first.")
    if owner.state not in (State.COMMITTED, State.SUSPENDED):
        raise UsageError(f"{action}: it is {owner.state}. Use a committed CaptureSession.")
    owner.require_no_capture(f"{change.verb}()")


@contextlib.contextmanager
def _deciding(owners: Sequence[Owner], change: _Change) -> Iterator[list[Item]]:
    """Vote on whether the block went well. Unlike a commit's, a failure here ends nothing."""
    owner = owners[0]
    lead = f"{owner.name!r} {change.otherwise}"
    manifest = [Item(f"CaptureSession {each.name!r}", owner.ranks) for each in owners]
    try:
        try:
            yield manifest
            if (interrupt := interrupts.take()) is not None:
                raise interrupt
        except BaseException as error:
            fields = {"session": owner.name, "purpose": change.purpose, "error": summarize(error)}
            events.error("sleep.failed", f"{lead}: {summarize(error)}", **fields)
            _refuse(owner, change, error)
            raise
        if (abort := _assent(owner, change, manifest)) is not None:
            raise CaptureAborted(f"{lead}: {abort.reason}", abort.rank)
    finally:
        linger(owner, Deadline(patience_of(owner)))


def _assent(owner: Owner, change: _Change, manifest: list[Item]) -> Abort | None:
    """A round that was given up without this rank may be that of a call it never made.

    To answer with it would leave this rank one call behind its peers for good, so it goes on to the
    next. If nobody comes there, it cannot tell whether they have died or it was late.
    """
    rank, deadline, has_missed = owner.rounds.team.rank, Deadline(owner.timeout), False
    vote = (owner.path, change.purpose, None, manifest, deadline)
    while isinstance(outcome := owner.rounds.agree(*vote), Abort):
        can_wait = change.starts_call and deadline.remaining and interrupts.held_since() is None
        if rank in outcome.absent and can_wait:
            has_missed = True
        elif has_missed and outcome.absent:
            reason = f"rank {rank} had missed its peers' last call, and then {outcome.reason}"
            return Abort(outcome.scope, None, reason)
        else:
            return outcome
    return None


def _refuse(owner: Owner, change: _Change, error: BaseException) -> None:
    """It too passes over such rounds, but leaves no veto behind for a call that is yet to come."""
    rounds, rank = owner.rounds, owner.rounds.team.rank
    refusal = Abort(owner.path, rank, f"rank {rank} failed with {summarize(error)}")
    deadline = Deadline(owner.timeout if isinstance(error, Exception) else GRACE)
    while rank in (late := rounds.veto(refusal).absent) and change.starts_call:
        if not rounds.await_any({*rounds.ranks} - {*late}, deadline):
            return


def _wait_for_devices(owner: Owner) -> None:
    for outermost in {inner.device: inner for inner in reversed(list(owner.tree()))}.values():
        outermost.wait_for_device()


def _suspensions(owners: Sequence[Owner]) -> list[Suspension]:
    return [inner.suspension for owner in owners for inner in owner.tree() if inner.suspension]


def _move(owners: list[Owner], old: State, new: State, event: str) -> None:
    for owner in owners:
        if owner.state is old:  # a nested one may have been closed meanwhile
            owner.state = new
            events.info(event, session=owner.name)


def _refuse_replay(label: str, owner: str, suspended: str) -> NoReturn:
    raise StaleGraph(
        f"graph {label!r} of {owner!r} cannot replay: it is suspended. Resume its memory, then "
        f"call resume() of {suspended!r} on every rank."
    )
