"""How a scope begins and ends.

When its ``with`` block exits, `finish` calls `_vote` and then `commit`. After an error on any rank
it calls `fail`, which rolls back. A rollback and a later `close` both go through `_release`.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import attrs

from graphlife.core import capture, events, faults, generators, health, interrupts
from graphlife.core.consensus.manifest import Item, Manifest, Mark
from graphlife.core.deadline import GRACE, Deadline
from graphlife.core.errors import CaptureAborted, ChannelBroken, UsageError, summarize
from graphlife.core.generators import RandomState
from graphlife.core.ledger import Entry, next_serial
from graphlife.core.release import Fault, ReleaseFailure, as_error, release
from graphlife.core.scope import Scope, State, innermost, scopes_of


@attrs.frozen(eq=False, repr=False)
class Checkpoint:
    """A savepoint, good only for the ``CaptureSession`` that made it."""

    _serial: int
    _graph_count: int
    _mark: Mark
    _random_state: RandomState


def checkpoint_of(scope: Scope) -> Checkpoint:
    random_state = scope.save_random_state()
    return Checkpoint(next_serial(), scope.graph_count, scope.manifest.mark(), random_state)


def begin(scope: Scope) -> None:
    """Make ``scope`` the innermost, with its hooks entered. If this raises, call `finish`."""
    events.info(
        "session.opened",
        session=scope.name,
        ranks=scope.ranks,
        device=str(scope.device.name),
        disposable=scope.is_disposable,
        timeout=scope.timeout,
    )
    faults.reach("open")
    scope.while_open.enter_context(generators.counting_threads())
    scope.random_state = scope.save_random_state()
    restore_random_state = functools.partial(scope.random_state.restore, scope.name)
    scope.on_rollback = [scope.device.save_stream(), restore_random_state]
    scope.while_open.enter_context(interrupts.wrapping_handlers())
    for hook in scope.hooks:
        scope.while_open.enter_context(hook.while_open(scope))
    innermost.set(scope)


def finish(scope: Scope, error: BaseException | None) -> None:
    """Vote, then commit or roll back. ``error`` itself is left for the caller to raise."""
    cause = error if error is not None else interrupts.take()
    if cause is None:
        try:
            _vote(scope)
        except BaseException as vote_error:  # noqa: BLE001 - raised below, after the rollback
            cause = vote_error
    if cause is not None:
        if (raised := fail(scope, cause)) is not error:
            raise raised
    elif not scope.is_disposable:
        commit(scope)
    elif failures := _roll_back(scope):
        raise as_error(scope.name, failures)


def _vote(scope: Scope) -> None:
    """Return once all ranks are ready to commit the same manifest, or raise."""
    scope.raise_if_failed()
    if (inner := scope.open_child) is not None or scope.capture is not None:
        what = f"CaptureSession {inner.name!r}" if inner else "a capture"
        raise UsageError(f"{scope.name!r} ended while {what} was still open. End that first.")
    scope.wait_for_device()
    graphs = [record for inner in scope.tree() for record in inner.live_graphs()]
    for hook in scope.hooks:
        hook.before_commit(scope, graphs)
    faults.reach("vote")
    if not scope.is_disposable or (random_state := scope.random_state) is None:
        _agree_to_commit(scope)
    # All ranks rewind their generators or none does, so that ranks that drew alike still do.
    elif any(scope.agree("the discard", not random_state.can_rewind() or None).payloads.values()):
        random_state.keep()


def _agree_to_commit(scope: Scope) -> None:
    hooks = {type(hook).__name__: hook for hook in scope.hooks if scope.parent is None}
    own = {name: offer for name, hook in hooks.items() if (offer := hook.offer(scope))}
    payloads = scope.agree("the commit", own or None).payloads
    for name in own:
        offers = {rank: each[name] for rank, each in payloads.items() if name in (each or ())}
        hooks[name].take_offers(scope, offers)


def commit(scope: Scope) -> None:
    """Keep all that the scope owns. A nested scope still rolls back if its parent does."""
    scope.while_open.close()
    scope.state = State.COMMITTED
    events.info("session.committed", session=scope.name, provisional=scope.parent is not None)
    if scope.parent is None:
        for inner in scope.tree():
            inner.sequence.detach()
        wait_for_readers(scope, Deadline(scope.timeout))
    else:
        scope.parent.manifest.extend([Item(f"CaptureSession {scope.name!r}", scope.ranks)])


def log_failure(scope: Scope, error: BaseException) -> None:
    if isinstance(error, CaptureAborted):
        events.info("session.aborted", session=scope.name, culprit=error.rank, error=error._reason)
    else:
        message = f"{scope.name!r} failed with {summarize(error)}"
        events.error("session.failed", message, session=scope.name, error=summarize(error))


def fail(scope: Scope, error: BaseException) -> BaseException:
    """Log ``error``, tell the peers and roll back. Return the exception for this rank to raise."""
    log_failure(scope, error)
    own_abort = scope.mark_failed(error)
    first_abort = scope.broadcast_abort(error)
    for inner in scope.tree():
        if inner.capture is not None:
            capture.discard(inner, inner.capture, error)
    for entry in scope.live_entries():
        entry.stop_waiting()
    failures = _roll_back(scope)

    if isinstance(error, ChannelBroken) and error.rank is not None:  # a peer's fault, not ours
        cause, error = error, scope.aborted(first_abort)
        error.__cause__ = cause
    elif first_abort.reason != own_abort.reason:
        error.add_note(f"In {scope.name!r}, also: {first_abort.reason}")
    if failures:
        release_error = as_error(scope.name, failures)
        if not isinstance(release_error, Exception):  # an interrupt or exit comes first
            return release_error
        error.add_note(str(release_error))
    return error


def _roll_back(scope: Scope) -> list[ReleaseFailure]:
    failures = _release((scope,), State.ROLLED_BACK, scope.timeout, peer_timeout(scope))
    for restore in scope.on_rollback:
        try:
            restore()
        except RuntimeError as error:
            failures.append(ReleaseFailure("the random state or current stream", error))
    return failures


def roll_back_to(scope: Scope, checkpoint: Checkpoint) -> None:
    """Release what the scope took after ``checkpoint``, and leave it open."""
    since = checkpoint._serial
    entries, _ = _taken_since(scope, since)
    for entry in sorted(entries, key=lambda entry: entry.serial):
        if entry.ranks:  # vote first, so a rank that rolls back alone leaves the channel intact
            purpose = f"the rollback of {entry.info.kind} {entry.info.name!r}"
            scope.agree(purpose, ranks=entry.ranks, compare=False)

    deadline = Deadline(scope.timeout)
    found = _faults(entries, deadline)
    failures = release_since(scope, since, scope.timeout, deadline) + found
    scope.graph_count = checkpoint._graph_count
    scope.manifest.rewind(checkpoint._mark)
    checkpoint._random_state.restore(scope.name)
    events.info("checkpoint.rolled_back", session=scope.name, serial=since)
    if failures:
        error = as_error(scope.name, failures)
        scope.mark_failed(error)
        raise error


def release_since(
    scope: Scope, since: int, peer_seconds: float, begun: Deadline | None = None
) -> list[ReleaseFailure]:
    """Release what the scope took after the serial ``since``. ``begun`` is as for `_release`."""
    entries, children = _taken_since(scope, since)
    deadline = begun or Deadline(scope.timeout)
    with _release_hooks([scope], entries, since) as after_graphs:
        failures = release(entries, scope.devices, deadline, Deadline(peer_seconds), after_graphs)
    for child in reversed(children):
        _set_final_state(child, State.ROLLED_BACK)
    return failures


def _taken_since(scope: Scope, since: int) -> tuple[list[Entry], list[Scope]]:
    children = [*itertools.takewhile(lambda child: child.serial > since, reversed(scope.children))]
    entries = [entry for entry in scope.entries_since(since) if entry.scope is scope]
    entries = [entry for entry in entries if not entry.outlasts_checkpoints]
    return entries + [entry for child in children for entry in child.live_entries()], children


def close(*scopes: Scope, timeout: float | None = None) -> list[ReleaseFailure]:
    """Release the scopes in one pass, so no rank waits on one before it has unmapped the rest.

    The result also has a `Fault` for each channel that had broken without the program's knowing.
    """
    for scope in scopes:
        if outer := next((s for s in scope.lineage() if s.state is State.OPEN), None):
            outer.manifest.append(Item(f"the closing of {scope.name!r}", scope.ranks))
    timeout = timeout or scopes[0].timeout
    deadline = Deadline(timeout)
    found = _faults([entry for scope in scopes for entry in list(scope.shared_entries)], deadline)
    return _release(scopes, State.CLOSED, timeout, timeout, deadline) + found


def _faults(entries: list[Entry], deadline: Deadline) -> list[ReleaseFailure]:
    return [
        Fault("the latest work", error) for error in health.unreported_faults(entries, deadline)
    ]


def release_early(entries: list[Entry], timeout: float) -> list[ReleaseFailure]:
    """Release entries that need no peer, and leave the state of their scopes as it is."""
    scopes = scopes_of(entries)
    devices, peer_deadline = {scope.device for scope in scopes}, Deadline(timeout)
    with _release_hooks(scopes, entries, None) as after_graphs:
        return release(entries, devices, Deadline(timeout), peer_deadline, after_graphs)


def _release(
    scopes: tuple[Scope, ...],
    final_state: State,
    timeout: float,
    peer_seconds: float,
    begun: Deadline | None = None,
) -> list[ReleaseFailure]:
    """``begun`` is the deadline of a wait for the device that the caller has already begun."""
    entries = [entry for scope in scopes for entry in scope.live_entries()]
    devices = {device for scope in scopes for device in scope.devices}
    peer_deadline = Deadline(peer_seconds)
    for scope in scopes:
        # From here on, work that an undo callable issues no longer belongs to this scope.
        for inner in reversed(list(scope.tree())):
            inner.while_open.close()
            if inner.state is State.OPEN:
                inner.state = State.BROKEN
    since = scopes[0].serial if final_state is State.ROLLED_BACK else None
    with _release_hooks(scopes, entries, since) as after_graphs:
        deadline = begun or Deadline(timeout)
        failures = release(entries, devices, deadline, peer_deadline, after_graphs)
    for scope in scopes:
        _set_final_state(scope, final_state)
    for scope in scopes:
        if not any(outer.state is State.OPEN for outer in scope.lineage()):
            wait_for_readers(scope, peer_deadline)
    return failures


@contextlib.contextmanager
def _release_hooks(
    scopes: Sequence[Scope], entries: list[Entry], undone_since: int | None
) -> Iterator[list[Callable[[], object]]]:
    """Enter each hook's `around_release`, and yield what they run once the graphs are reset."""
    with contextlib.ExitStack() as stack:
        hooks = dict.fromkeys(hook for scope in scopes for hook in scope.hooks)
        around = (hook.around_release(scopes, entries, undone_since) for hook in hooks)
        yield [*filter(None, map(stack.enter_context, around))]


def _set_final_state(scope: Scope, final_state: State) -> None:
    """Move the scope and those inside it to ``final_state``, or to broken if anything is left."""
    for child in list(scope.children):
        _set_final_state(child, final_state)
    scope.manifest = Manifest()
    scope.attached.clear()
    scope.state = State.BROKEN if scope.entries or scope.children else final_state
    events.info(f"session.{scope.state}", session=scope.name)
    if scope.state is final_state and scope.parent is not None:
        scope.parent.children.pop(scope, None)
    for hook in scope.hooks if scope.parent is None else ():
        hook.ended(scope)


def peer_timeout(scope: Scope) -> float:
    """Return the timeout for peers in a rollback: at most `GRACE` if one has already timed out."""
    return min(GRACE, scope.timeout) if scope.store_group.timed_out_ranks else scope.timeout


def wait_for_readers(scope: Scope, deadline: Deadline) -> None:
    if not scope.store_group.wait_for_readers(deadline):
        events.info("store.unread", session=scope.name)
