"""Makes graphs and registrations go before their process group, whoever ends that."""

import functools
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future

import torch.distributed as dist
from torch.distributed import ProcessGroup

from graphlife.core import events, ledger, transaction
from graphlife.core.deadline import GRACE, Deadline, in_background
from graphlife.core.device import Device
from graphlife.core.errors import DeadlineExceeded, GraphlifeError, summarize
from graphlife.core.interrupts import shielded
from graphlife.core.ledger import Entry
from graphlife.core.owner import roots
from graphlife.core.release import as_error
from graphlife.devices.patches import Method, Patches
from graphlife.resources import groups

_first: dict[Entry, weakref.WeakSet[ProcessGroup]] = {}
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


def are_stuck(devices: set[Device], timeout: float) -> bool:
    """Whether work is still running after ``timeout``, even once our own kernels have given up."""
    if not _are_busy(devices, Deadline(timeout)):
        return False
    _stop_our_kernels()
    return _are_busy(devices, Deadline(GRACE))


def abort(group: ProcessGroup, why: str) -> Future[object]:
    """Stop the group's kernels now. The future ends only once its graphs are gone."""
    name = groups.describe(group)
    events.warning("group.aborted", f"aborting {name}, because {why}.", group=name)
    return _start_abort(group)


def await_end(ending: Future[object], name: str, timeout: float) -> None:
    if not Deadline(timeout).wait(ending):
        raise DeadlineExceeded(
            f"{name} has not ended after {timeout:g} s. NCCL waits for every graph that captured "
            "it: reset those that were made outside any CaptureSession. It may also wait for a "
            "peer: end the group on all its ranks."
        )
    ending.result()


def _start_abort(group: ProcessGroup) -> Future[object]:
    for prepare in before_abort:
        prepare(group)
    with _patches.applied():
        return in_background(functools.partial(_patches.original(ProcessGroup, "abort"), group))


def _stop_our_kernels() -> None:
    for entry in ledger.live_entries():
        entry.cancel()


def _are_busy(devices: set[Device], deadline: Deadline) -> bool:
    for device in devices:
        try:
            device.synchronize(deadline)
        except DeadlineExceeded:
            return True
        except GraphlifeError as error:  # the release that follows meets it again, and raises it
            events.info("device.unready", device=str(device.name), error=summarize(error))
    return False


def _seem_busy(entries: list[Entry]) -> bool:
    """While another thread waits to free memory, the driver may hold up the question too."""
    if any(inner.capture for root in list(roots) for inner in root.tree()):
        return False  # the question would spoil that capture
    asking = in_background(lambda: _are_busy(devices_of(entries), Deadline(GRACE)))
    return not Deadline(2 * GRACE).wait(asking) or asking.result()


def _abort_others(group: ProcessGroup, why: str) -> dict[ProcessGroup, Future[object]]:
    return {each: abort(each, why) for each in groups.nccl_backends() if each is not group}


def _unstick(
    group: ProcessGroup, devices: set[Device], timeout: float, *, is_abort: bool
) -> dict[ProcessGroup, Future[object]]:
    """Abort no more than it takes. torch ends groups in turn, so the stuck one may come later."""
    why = f"the device is still busy after {timeout:g} s"
    if not is_abort and not are_stuck(devices, timeout):
        return {}
    aborts = {group: _start_abort(group) if is_abort else abort(group, why)}
    if are_stuck(devices, timeout):
        aborts |= _abort_others(group, why)
    return aborts


def _timeout_of(entries: list[Entry]) -> float:
    return max(entry.owner.timeout for entry in entries if entry.owner)


def _announce(entries: list[Entry], name: str) -> None:
    for entry in entries:
        if entry.owner is not None:
            entry.owner.require_no_capture(f"end {name}")
    first = f"{entries[0].info.kind} {entries[0].info.name!r} of {entries[0].info.owner!r}"
    more = f" and {len(entries) - 1} more" if len(entries) > 1 else ""
    message = f"releasing {first}{more}, since {name} is ending. Call graphlife.shutdown() first."
    events.warning("group.ending", message, group=name, serials=[e.serial for e in entries])


def _release_holders(ending: Iterable[ProcessGroup], name: str, timeout: float) -> None:
    entries = list(dict.fromkeys(entry for group in ending for entry in holders(group)))
    problems = transaction.release_early(entries, timeout)
    if any(entry.is_live and entry.info.kind == "graph" for entry in entries):
        raise as_error(name, problems)
    for entry in entries:  # a registration ends with its communicator
        entry.close()


def _end_held(original: Method, group: ProcessGroup, entries: list[Entry], is_abort: bool) -> None:
    name, timeout = groups.describe(group), _timeout_of(entries)
    _announce(entries, name)
    aborts = _unstick(group, devices_of(entries), timeout, is_abort=is_abort)
    _release_holders([group, *aborts], name, timeout)
    for ending in aborts.values() or [in_background(lambda: original(group))]:
        await_end(ending, name, timeout)


def _end_unheld(original: Method, group: ProcessGroup, others: list[Entry]) -> None:
    """NCCL frees device memory as it ends a group, which waits for the kernels of all others."""
    name, timeout = groups.describe(group), _timeout_of(others)
    ending, aborts = in_background(lambda: original(group)), {}
    if not Deadline(timeout).wait(ending) and _seem_busy(others):
        _stop_our_kernels()
        if not Deadline(GRACE).wait(ending):
            _announce(others, name)
            aborts = _abort_others(group, f"{name} has waited {timeout:g} s for the device")
            _release_holders(aborts, name, timeout)
    for each in (ending, *aborts.values()):
        await_end(each, name, timeout)


@shielded
def _end(original: Method, group: ProcessGroup, *, is_abort: bool) -> None:
    if entries := holders(group):
        _end_held(original, group, entries, is_abort)
    elif (others := holders()) and group in groups.nccl_backends():
        _end_unheld(original, group, others)
    else:
        original(group)


_patches = Patches(
    {
        (ProcessGroup, "shutdown"): functools.partial(_end, is_abort=False),
        (ProcessGroup, "abort"): functools.partial(_end, is_abort=True),
    }
)
