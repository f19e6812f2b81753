"""Makes graphs and registrations go before their process group, whoever ends that."""

import functools
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed import ProcessGroup

from graphlife.core import events, transaction
from graphlife.core.deadline import DEFAULT_TIMEOUT, GRACE, Deadline
from graphlife.core.device import Device
from graphlife.core.errors import DeadlineExceeded
from graphlife.core.interrupts import shielded
from graphlife.core.ledger import Entry
from graphlife.core.owner import roots
from graphlife.core.release import as_error
from graphlife.devices.patches import Method, Patches
from graphlife.resources import endings, groups, stalls


class _Leftover(NamedTuple):
    timeout: float
    unpatch: Callable[[], None]


_first: dict[Entry, weakref.WeakSet[ProcessGroup]] = {}
_leftovers: dict[ProcessGroup, _Leftover] = {}
before_abort: list[Callable[[ProcessGroup], None]] = []


def put_first(entry: Entry, held: Iterable[ProcessGroup]) -> None:
    """Release ``entry`` before any of ``held`` ends; if it is empty, before the default group."""
    unpatch = _patches.apply()
    _first[entry] = weakref.WeakSet(held)
    entry.on_close += (lambda: _first.pop(entry), unpatch)


def holders(group: ProcessGroup | None = None) -> list[Entry]:
    """What must go before ``group``, or before any."""
    is_default = group is not None and group is dist.group.WORLD
    pairs = _first.copy().items()
    return [e for e, held in pairs if group is None or group in held or (is_default and not held)]


def devices_of(entries: Iterable[Entry]) -> set[Device]:
    return {entry.owner.device for entry in entries if entry.owner is not None}


def destroy_nccl_groups(timeout: float) -> None:
    """In torch's order. They stay listed, and a destroy of all will find nothing to wait for."""
    with _patches.applied():
        destroy = _patches.original(ProcessGroup, "shutdown")
        try:
            for group in sorted(groups.nccl_backends(), key=lambda g: g.group_name, reverse=True):
                endings.await_end(endings.start(destroy, group), groups.describe(group), timeout)
        finally:
            _guard_leftovers(timeout)


def abort(group: ProcessGroup, why: str) -> Future[object]:
    """Stop the group's kernels now. The future ends only once its graphs are gone."""
    if endings.end_of(group) is None:
        name = groups.describe(group)
        events.warning("group.aborted", f"aborting {name}, because {why}.", group=name)
    return _start_abort(group)


def abort_all(why: str) -> dict[ProcessGroup, Future[object]]:
    """Every NCCL group whose end has not begun. Returns the ends of all."""
    return {group: abort(group, why) for group in groups.nccl_backends()}


def _start_abort(group: ProcessGroup) -> Future[object]:
    for prepare in before_abort:
        prepare(group)
    with _patches.applied():
        return endings.start(_patches.original(ProcessGroup, "abort"), group)


def _unstick(
    group: ProcessGroup, devices: set[Device], timeout: float, *, is_abort: bool
) -> dict[ProcessGroup, Future[object]]:
    """Abort no more than it takes. torch ends groups in turn, so the stuck one may come later."""
    why = f"the device is still busy after {timeout:g} s"
    if not is_abort and not stalls.are_stuck(devices, timeout):
        return {}
    aborts = {group: _start_abort(group) if is_abort else abort(group, why)}
    if stalls.are_stuck(devices, timeout):
        aborts |= abort_all(why)
    return aborts


def _timeout_of(entries: list[Entry]) -> float:
    timeouts = [entry.owner.timeout for entry in entries if entry.owner]
    timeouts = timeouts or [leftover.timeout for leftover in _leftovers.copy().values()]
    return max(timeouts, default=DEFAULT_TIMEOUT)


def _holders_of(ending: Iterable[ProcessGroup]) -> list[Entry]:
    return list(dict.fromkeys(entry for group in ending for entry in holders(group)))


def _announce(entries: list[Entry], name: str) -> None:
    for entry in entries:
        if entry.owner is not None:
            entry.owner.require_no_capture(f"end {name}")
    first = f"{entries[0].info.kind} {entries[0].info.name!r} of {entries[0].info.owner!r}"
    more = f" and {len(entries) - 1} more" if len(entries) > 1 else ""
    message = f"releasing {first}{more}, since {name} is ending. Call graphlife.shutdown() first."
    events.warning("group.ending", message, group=name, serials=[e.serial for e in entries])


def _release(entries: list[Entry], name: str, timeout: float) -> None:
    problems = transaction.release_early(entries, timeout)
    if any(entry.is_live and entry.info.kind == "graph" for entry in entries):
        raise as_error(name, problems)
    for entry in entries:  # a registration ends with its communicator
        entry.close()


@shielded
def _end_held(original: Method, group: ProcessGroup, timeout: float, is_abort: bool) -> None:
    name, entries = groups.describe(group), holders(group)
    _announce(entries, name)
    aborts = _unstick(group, devices_of(entries), timeout, is_abort=is_abort)
    _release(_holders_of([group, *aborts]), name, timeout)
    for ending in aborts.values() or [endings.start(original, group)]:
        endings.await_end(ending, name, timeout)


@shielded
def _end_unheld(original: Method, group: ProcessGroup, timeout: float, is_abort: bool) -> None:
    name, devices = groups.describe(group), devices_of(holders())
    if is_abort or not devices or (stall := endings.find_stall([group], timeout)) is None:
        ending = endings.start(original, group)
    else:  # now or never: a destroy would wait for that collective, and keep any abort out
        ending = abort(group, stall)
    # NCCL frees device memory as it ends a group, which waits for the kernels of all others.
    if devices and not Deadline(timeout).wait(ending) and _seem_busy(devices):
        stalls.stop_our_kernels(timeout)
        if not Deadline(GRACE).wait(ending):
            _give_up_others(group, devices, timeout)
    endings.await_end(ending, name, timeout)


def _seem_busy(devices: set[Device]) -> bool:
    if any(inner.capture for root in list(roots) for inner in root.tree()):
        return False  # the question would spoil that capture
    return stalls.are_busy(devices, GRACE)


def _give_up_others(group: ProcessGroup, devices: set[Device], timeout: float) -> None:
    name = groups.describe(group)
    aborts = abort_all(f"{name} has waited {timeout:g} s for the device")
    for entry in (entries := _holders_of(aborts)):
        entry.retire()
    if stalls.are_busy(devices, timeout):
        raise DeadlineExceeded(
            f"{name} still waits for the device, although every other NCCL group is aborted. "
            "Abort the communicators that are not torch's, or restart the process."
        )
    if entries:
        _announce(entries, name)
        _release(entries, name, timeout)
    for ending in aborts.values():
        endings.await_end(ending, name, timeout)


def _is_half_done() -> bool:
    """torch lists a group until the call that ends it has succeeded."""
    return any(map(endings.was_begun, groups.nccl_backends()))


@shielded
def _guard_leftovers(timeout: float) -> None:
    """A repeated call must end no listed group twice, and needs deadlines for the rest."""
    if not _is_half_done():
        return
    for group in groups.nccl_backends():
        if group not in _leftovers:
            _leftovers[group] = _Leftover(timeout, _patches.apply())


def _unguard(*guarded: ProcessGroup) -> None:
    for group in guarded:
        if (leftover := _leftovers.pop(group, None)) is not None:
            leftover.unpatch()


def _end(original: Method, group: ProcessGroup, *, is_abort: bool) -> None:
    if not _is_half_done():  # the end that failed has since been made good
        _unguard(*_leftovers)
    entries = holders(group)
    if not entries and not (group in groups.nccl_backends() and (holders() or _is_half_done())):
        original(group)
        return
    timeout = _timeout_of(entries or holders())
    try:
        (_end_held if entries else _end_unheld)(original, group, timeout, is_abort)
    except BaseException:  # also the Ctrl-C that a shield held back until the end was over
        _guard_leftovers(timeout)
        raise
    _unguard(group)


_patches = Patches(
    {
        (ProcessGroup, "shutdown"): functools.partial(_end, is_abort=False),
        (ProcessGroup, "abort"): functools.partial(_end, is_abort=True),
    }
)
