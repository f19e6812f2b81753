"""Releases everything in the process: in `shutdown`, or as the interpreter exits."""

import os

import torch.distributed as dist

from graphlife.core import events, ledger, transaction
from graphlife.core.consensus.store_group import store_group_of
from graphlife.core.deadline import DEFAULT_TIMEOUT, GRACE, Deadline, checked_timeout
from graphlife.core.errors import GraphlifeError, UsageError, summarize
from graphlife.core.interrupts import shielded
from graphlife.core.ledger import Phase
from graphlife.core.release import Fault, ReleaseFailure, as_error
from graphlife.core.scope import ENDED, Scope, State, roots, scopes_of
from graphlife.nccl import groups, hangs, teardown

_EXIT_TIMEOUT = 5.0
"""Seconds that running work gets, once the interpreter exits or the groups are aborted."""


@shielded
def shutdown(*, destroy_groups: bool = True, timeout: float = DEFAULT_TIMEOUT) -> None:
    """Release all graphs, then registrations, channels and the rest; then destroy the groups.

    Collective and repeatable. Communicators and workspaces are closed too.

    Args:
        destroy_groups: Pass ``False`` to leave torch's process groups as they are.
        timeout: Seconds for each wait: for the device, the peers and the groups.

    Raises:
        GraphlifeError: Something is kept, as it must be if a peer has died; all else is released.
            Or the groups could not be destroyed, and the process must be restarted.
        ChannelBroken: All is released, but a collective had failed and no call has raised that.
    """
    timeout = checked_timeout(timeout, "shutdown()")
    if not isinstance(destroy_groups, bool):
        raise UsageError(f"destroy_groups of shutdown() is {destroy_groups!r}. Pass True or False.")
    if destroy_groups and teardown.failure is not None:
        raise GraphlifeError(teardown.failure)
    scopes = _unreleased_roots()
    devices = {inner.device for root in scopes for inner in root.tree()}
    if destroy_groups and groups.nccl_backends():  # an eager collective may hang too
        devices |= hangs.gpus_in_use()
    if (is_hung := hangs.device_is_hung(devices, timeout)) and destroy_groups:
        teardown.abort_all(f"the device is still busy after {timeout:g} s")
    failures = _release(scopes, min(timeout, _EXIT_TIMEOUT) if is_hung else timeout)

    try:
        if dist.is_initialized() and dist.group.WORLD is not None:
            store_group = store_group_of(dist.group.WORLD, "shutdown()")
            is_kept = not all(isinstance(failure, Fault) for failure in failures)
            has_failed = is_kept or is_hung or store_group.timed_out_ranks
            if not store_group.exit_barrier(Deadline(GRACE if has_failed else timeout)):
                events.info("store.unread")
            if destroy_groups:
                _destroy_groups(failures, timeout)
    finally:
        events.info("shutdown.finished", kept=len(ledger.live_entries()))
    if failures:
        raise as_error("the process", failures)


def at_exit(pid: int) -> None:
    """Reset the graphs that use NCCL, whose destructor would wait for them. It needs no peer."""
    if os.getpid() != pid:  # a forked child inherits the handler
        return
    held = [entry for entry in ledger.live_entries() if entry.ranks] + teardown.dependents()
    on_gpus = [entry for entry in held if any(s.is_cuda for s in scopes_of([entry]))]
    devices, aborts = teardown.devices_of(on_gpus), {}
    # From 2.14, torch waits for the device as it unloads, so a hung device would block the exit.
    if hangs.device_is_hung(devices, _EXIT_TIMEOUT):
        aborts = teardown.abort_all(f"the device is still busy {_EXIT_TIMEOUT:g} s into the exit")
        hangs.device_is_busy(devices, _EXIT_TIMEOUT)
    for entry in on_gpus:
        if entry.steps and entry.steps[0].phase is Phase.GRAPHS:
            entry.retire()
            try:
                entry.steps[0].run(Deadline(GRACE))
            except RuntimeError as error:
                message = f"keeping graph {entry.info.name!r} at exit: {summarize(error)}"
                events.warning("resource.kept", message, **entry.fields())
            else:
                entry.close()
    deadline = Deadline(_EXIT_TIMEOUT)
    for abort in aborts.values():  # its thread must be out of torch before Python ends
        deadline.wait(abort)


def _unreleased_roots() -> list[Scope]:
    scopes = sorted((s for s in list(roots) if s.state not in ENDED), key=lambda s: s.serial)
    for scope in scopes:
        if scope.state is State.OPEN and not scope.is_watch:
            raise UsageError(f"cannot shut down while {scope.name!r} is open. Leave it first.")
        scope.require_no_capture("shut down")
    return scopes


def _release(scopes: list[Scope], timeout: float) -> list[ReleaseFailure]:
    failures = []
    if watched := [entry for scope in scopes if scope.is_watch for entry in scope.live_entries()]:
        failures += transaction.release_early(watched, timeout)
    if sessions := [scope for scope in scopes if not scope.is_watch]:
        failures += transaction.close(*sessions, timeout=timeout)
    for closable, close in list(ledger.closers.items()):
        close(closable)
    if not any(entry.info.kind == "graph" for entry in ledger.live_entries()):
        dropped = [entry for entry in ledger.live_entries() if entry.scope is None]
        failures += transaction.release_early(dropped, timeout)
    return failures


def _destroy_groups(failures: list[ReleaseFailure], timeout: float) -> None:
    """Destroy the groups. If a graph still uses one, keep them, or raise if they were aborted."""
    if not (survivors := groups.graphs_with_collectives()):
        for entry in teardown.dependents():  # a registration ends with its communicator
            entry.close()
        teardown.destroy_all(timeout)
    elif any(map(teardown.is_ending, groups.nccl_backends())):
        why = f"{survivors[0]} could not be released, although the NCCL groups were aborted"
        raise teardown.fail_permanently(why) from (
            as_error("the process", failures) if failures else None
        )
    else:
        still_held = GraphlifeError(f"{survivors[0]} still holds one")
        failures.append(ReleaseFailure("the process groups", still_held))
