"""How an owner ends: commit, rollback, rollback to a checkpoint, and close."""

from collections.abc import Callable

import attrs

from graphlife.core import auditing, events, faults, interrupts
from graphlife.core.deadline import GRACE, Deadline
from graphlife.core.errors import CaptureAborted, ChannelBroken, UsageError, summarize
from graphlife.core.ledger import Entry
from graphlife.core.manifest import Item
from graphlife.core.owner import Owner, State
from graphlife.core.release import Problem, as_error, release
from graphlife.core.rounds import Abort


@attrs.frozen(eq=False, repr=False)
class Checkpoint:
    """A savepoint, good only for the ``CaptureSession`` that made it."""

    _serial: int
    _manifest_length: int
    _restore_random_state: Callable[[], None]


def finish(owner: Owner, error: BaseException | None) -> None:
    """Vote, then commit or roll back. Raises only what must take the place of ``error``."""
    failure = error if error is not None else interrupts.take()
    if failure is None:
        try:
            _vote(owner)
        except BaseException as refusal:  # noqa: BLE001 - raised below, after the rollback
            failure = refusal
    if failure is not None:
        if (raised := fail(owner, failure)) is not error:
            raise raised
    elif not owner.is_disposable:
        commit(owner)
    elif problems := _roll_back(owner):
        raise as_error(owner.name, problems)


def commit(owner: Owner) -> None:
    owner.while_open.close()
    owner.state = State.COMMITTED
    events.info("session.committed", session=owner.name, provisional=owner.parent is not None)
    if owner.parent is None:
        for inner in owner.tree():
            inner.rounds.detach()
        linger(owner, Deadline(owner.timeout))
    else:
        owner.parent.manifest.append(Item(f"CaptureSession {owner.name!r}", owner.ranks))


def fail(owner: Owner, error: BaseException) -> BaseException:
    """Log ``error``, tell the peers and roll back. Returns what this rank should raise."""
    if isinstance(error, CaptureAborted):
        events.info("session.aborted", session=owner.name, culprit=error.rank, error=error._reason)
    else:
        message = f"{owner.name!r} failed with {summarize(error)}"
        events.error("session.failed", message, session=owner.name, error=summarize(error))
    own = owner.doom(error)
    first = owner.announce(error)
    for inner in owner.tree():
        if inner.capture is not None:
            inner.capture.discard(error)
    for entry in owner.live_entries():
        entry.cancel()
    problems = _roll_back(owner)

    if isinstance(error, ChannelBroken) and error.rank is not None:  # a peer's fault, not ours
        cause, error = error, owner.aborted(first)
        error.__cause__ = cause
    elif first.reason != own.reason:
        error.add_note(f"In {owner.name!r}, also: {first.reason}")
    if problems:
        trouble = as_error(owner.name, problems)
        if not isinstance(trouble, Exception):
            return trouble
        error.add_note(str(trouble))
    return error


def roll_back_to(owner: Owner, checkpoint: Checkpoint) -> None:
    since = checkpoint._serial
    children = [child for child in owner.children if child.serial > since]
    entries = [entry for entry in owner.entries if entry.is_live and entry.serial > since]
    entries = [entry for entry in entries if not entry.outlasts_checkpoints]
    entries += [entry for child in children for entry in child.live_entries()]
    for entry in sorted(entries, key=lambda entry: entry.serial):
        if entry.ranks:  # a rank on its own must find out now, while the channel is still whole
            purpose = f"the rollback of {entry.info.kind} {entry.info.name!r}"
            owner.agree(purpose, ranks=entry.ranks, compare=False)

    devices = {inner.device for inner in owner.tree()}
    with auditing.auditor.releasing([owner], entries, since) as after_graphs:
        problems = release(entries, devices, owner.timeout, Deadline(owner.timeout), after_graphs)
    for child in children:
        _settle(child, State.ROLLED_BACK)
    owner.graphs = {label: pair for label, pair in owner.graphs.items() if pair[1].serial < since}
    del owner.manifest[checkpoint._manifest_length :]
    checkpoint._restore_random_state()
    events.info("checkpoint.rolled_back", session=owner.name, serial=since)
    if problems:
        error = as_error(owner.name, problems)
        owner.doom(error)
        raise error


def close(*owners: Owner, timeout: float | None = None) -> list[Problem]:
    """Release the owners as one, so that no rank waits on one before it has let go of the rest."""
    for owner in owners:
        if outer := next((o for o in owner.lineage() if o.state is State.OPEN), None):
            outer.manifest.append(Item(f"the closing of {owner.name!r}", owner.ranks))
    timeout = timeout or owners[0].timeout
    return _release(owners, State.CLOSED, timeout, timeout)


def release_early(entries: list[Entry], timeout: float) -> list[Problem]:
    """Release entries that need no peer, and leave their owners as they are."""
    owners = list(dict.fromkeys(entry.owner for entry in entries if entry.owner is not None))
    devices, peers = {owner.device for owner in owners}, Deadline(timeout)
    if not owners:
        return release(entries, devices, timeout, peers, lambda: None)
    with auditing.auditor.releasing(owners, entries, None) as after_graphs:
        return release(entries, devices, timeout, peers, after_graphs)


def patience_of(owner: Owner) -> float:
    """A rank that has just missed one deadline is not given a second."""
    return min(GRACE, owner.timeout) if owner.rounds.team.absent else owner.timeout


def linger(owner: Owner, deadline: Deadline) -> None:
    if not owner.rounds.team.linger(deadline):
        events.info("store.unread", session=owner.name)


def _vote(owner: Owner) -> None:
    owner.raise_if_doomed()
    inner = next((child for child in owner.children if child.state is State.OPEN), None)
    if inner is not None or owner.capture is not None:
        what = f"CaptureSession {inner.name!r}" if inner else "a capture"
        raise UsageError(f"{owner.name!r} ended while {what} was still open. End that first.")
    owner.wait_for_device()
    if (finding := auditing.auditor.veto(owner)) is not None:
        rank = owner.rounds.team.rank
        raise owner.aborted(Abort(owner.path, rank, f"on rank {rank}, {finding.message}"))
    faults.reach("vote")
    owner.agree("the discard" if owner.is_disposable else "the commit")


def _roll_back(owner: Owner) -> list[Problem]:
    problems = _release((owner,), State.ROLLED_BACK, owner.timeout, patience_of(owner))
    for restore in owner.restore:
        try:
            restore()
        except RuntimeError as error:
            problems.append(Problem("the random state or current stream", error))
    return problems


def _release(
    owners: tuple[Owner, ...], goal: State, timeout: float, patience: float
) -> list[Problem]:
    entries = [entry for owner in owners for entry in owner.live_entries()]
    devices = {inner.device for owner in owners for inner in owner.tree()}
    peers = Deadline(patience)
    for owner in owners:
        # From here on, work that an undo callable issues is no longer this owner's.
        for inner in reversed(list(owner.tree())):
            inner.while_open.close()
            if inner.state is State.OPEN:
                inner.state = State.BROKEN
    since = owners[0].serial if goal is State.ROLLED_BACK else None
    with auditing.auditor.releasing(owners, entries, since) as after_graphs:
        problems = release(entries, devices, timeout, peers, after_graphs)
    for owner in owners:
        _settle(owner, goal)
    for owner in owners:
        if not any(outer.state is State.OPEN for outer in owner.lineage()):
            linger(owner, peers)
    return problems


def _settle(owner: Owner, goal: State) -> None:
    for child in list(owner.children):
        _settle(child, goal)
    owner.forget_released()
    owner.manifest, owner.suspension = [], None
    owner.state = State.BROKEN if owner.entries or owner.children else goal
    events.info(f"session.{owner.state}", session=owner.name)
    if owner.state is goal and owner.parent is not None and owner in owner.parent.children:
        owner.parent.children.remove(owner)
