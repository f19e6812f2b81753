"""The end of everything in the process: by `shutdown`, or as the interpreter exits."""

import os
from concurrent.futures import Future

import torch.distributed as dist

from graphlife.core import events, ledger, transaction
from graphlife.core.deadline import DEFAULT_TIMEOUT, GRACE, Deadline, checked_timeout
from graphlife.core.errors import GraphlifeError, UsageError, summarize
from graphlife.core.interrupts import shielded
from graphlife.core.ledger import Phase
from graphlife.core.owner import ENDED, Owner, State, roots
from graphlife.core.release import Problem, as_error
from graphlife.core.team import team_of
from graphlife.resources import disbanding, endings, groups, stalls

_AT_EXIT = 5.0
"""Seconds that running work gets, once the interpreter exits."""

_GROUPS = "the process groups"


@shielded
def shutdown(*, destroy_groups: bool = True, timeout: float = DEFAULT_TIMEOUT) -> None:
    """Release all graphs, then registrations, channels and the rest; then end the process groups.

    Collective and repeatable. Communicators and workspaces are closed too.

    Args:
        destroy_groups: Pass ``False`` to leave torch's process groups as they are.
        timeout: Seconds for each wait: for the device, the peers and the groups.

    Raises:
        GraphlifeError: Something is kept, as it must be if a peer has died; all else is released.
            Or a group has not ended, and those after it are left for the next call.
    """
    timeout = checked_timeout(timeout, "shutdown()")
    if not isinstance(destroy_groups, bool):
        raise UsageError(f"destroy_groups of shutdown() is {destroy_groups!r}. Pass True or False.")
    owners = _closable()
    is_stuck = stalls.are_stuck({o.device for root in owners for o in root.tree()}, timeout)
    if destroy_groups and is_stuck:
        disbanding.abort_all(f"the device is still busy after {timeout:g} s")
    elif destroy_groups and (stall := endings.find_stall(groups.nccl_backends(), timeout)):
        disbanding.abort_all(stall)  # even an idle group's destroy may wait for a peer that hangs
        is_stuck = True
    problems = _release(owners, min(timeout, _AT_EXIT) if is_stuck else timeout)

    if destroy_groups and (destroying := endings.running_world_destroy()):
        problems += _await_destroy(destroying, timeout)
    elif dist.is_initialized() and dist.group.WORLD is not None:
        team = team_of(dist.group.WORLD, "shutdown()")
        # If only groups were left to end, peers whose first call succeeded do not come again.
        is_alone = team.has_left and all(owner.is_watch for owner in owners)
        is_hurried = problems or is_stuck or team.absent or is_alone
        if not team.part(Deadline(GRACE if is_hurried else timeout)):
            events.info("store.unread")
        if destroy_groups:
            team.has_left = True
            problems += _destroy_groups(timeout)
    events.info("shutdown.finished", kept=len(ledger.live_entries()))
    if problems:
        raise as_error("the process", problems)


def at_exit(pid: int) -> None:
    """Reset the graphs that hold NCCL, whose destructor would wait for them. No peer is asked."""
    if os.getpid() != pid:
        return
    held = [entry for entry in ledger.live_entries() if entry.ranks] + disbanding.holders()
    on_gpus = [entry for entry in held if entry.owner and entry.owner.device.name.type == "cuda"]
    # A graph that is still running is freed when it stops, and NCCL's destructor stops it.
    stalls.are_stuck(disbanding.devices_of(on_gpus), _AT_EXIT)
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


def _closable() -> list[Owner]:
    owners = sorted((o for o in list(roots) if o.state not in ENDED), key=lambda o: o.serial)
    for owner in owners:
        if owner.state is State.OPEN and not owner.is_watch:
            raise UsageError(f"cannot shut down while {owner.name!r} is open. Leave it first.")
        owner.require_no_capture("shut down")
    return owners


def _release(owners: list[Owner], timeout: float) -> list[Problem]:
    problems = []
    if watched := [entry for owner in owners if owner.is_watch for entry in owner.live_entries()]:
        problems += transaction.release_early(watched, timeout)
    if sessions := [owner for owner in owners if not owner.is_watch]:
        problems += transaction.close(*sessions, timeout=timeout)
    for closable, close in list(ledger.closers.items()):
        close(closable)
    if not any(entry.info.kind == "graph" for entry in ledger.live_entries()):
        dropped = [entry for entry in ledger.live_entries() if entry.owner is None]
        problems += transaction.release_early(dropped, timeout)
    return problems


def _destroy_groups(timeout: float) -> list[Problem]:
    if survivors := groups.uses():
        return [Problem(_GROUPS, GraphlifeError(f"{survivors[0]} still holds one"))]
    for entry in disbanding.holders():  # a registration ends with its communicator
        entry.close()

    try:
        disbanding.destroy_nccl_groups(timeout)
    except RuntimeError as error:
        return [Problem(_GROUPS, error)]
    return _await_destroy(endings.start_world_destroy(), timeout)


def _await_destroy(destroying: Future[None], timeout: float) -> list[Problem]:
    try:
        endings.await_end(destroying, "a process group", timeout)
    except RuntimeError as error:
        return [Problem(_GROUPS, error)]
    return []
