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
    for entry in ledger.live_entries():
        entry.cancel()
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
            "it: reset those that were made outside any CaptureSession."
        )
    ending.result()


def _start_abort(group: ProcessGroup) -> Future[object]:
    for prepare in before_abort:
        prepare(group)
    with _patches.applied():
        return in_background(functools.partial(_patches.original(ProcessGroup, "abort"), group))


def _are_busy(devices: set[Device], deadline: Deadline) -> bool:
    for device in devices:
        try:
            device.synchronize(deadline)
        except DeadlineExceeded:
            return True
        except GraphlifeError as error:  # the release that follows meets it again, and raises it
            events.info("device.unready", device=str(device.name), error=summarize(error))
    return False


def _unstick(
    group: ProcessGroup, devices: set[Device], timeout: float, *, is_abort: bool
) -> dict[ProcessGroup, Future[object]]:
    """Abort no more than it takes. torch ends groups in turn, so the stuck one may come later."""
    why = f"the device is still busy after {timeout:g} s"
    if not is_abort and not are_stuck(devices, timeout):
        return {}
    aborts = {group: _start_abort(group) if is_abort else abort(group, why)}
    # While the abort waits to free memory, the driver may hold up this question too.
    asking = in_background(lambda: are_stuck(devices, timeout))
    if not Deadline(timeout + 2 * GRACE).wait(asking) or asking.result():
        aborts |= {each: abort(each, why) for each in groups.nccl_backends() if each is not group}
    return aborts


def _warn_of_release(entries: list[Entry], name: str) -> None:
    first = f"{entries[0].info.kind} {entries[0].info.name!r} of {entries[0].info.owner!r}"
    more = f" and {len(entries) - 1} more" if len(entries) > 1 else ""
    message = f"releasing {first}{more}, since {name} is ending. Call graphlife.shutdown() first."
    events.warning("group.ending", message, group=name, serials=[e.serial for e in entries])


@shielded
def _end(original: Method, group: ProcessGroup, *, is_abort: bool) -> None:
    entries = holders(group)
    # Ending any NCCL group frees device memory, which waits for the kernels of all the others.
    in_the_way = entries or (holders() if group in groups.nccl_backends() else [])
    if not (owners := [entry.owner for entry in in_the_way if entry.owner is not None]):
        original(group)
        return
    name, timeout = groups.describe(group), max(owner.timeout for owner in owners)
    for owner in owners:
        owner.require_no_capture(f"end {name}")
    if entries:
        _warn_of_release(entries, name)

    aborts = _unstick(group, devices_of(in_the_way), timeout, is_abort=is_abort)
    entries = list(dict.fromkeys([*entries, *(e for each in aborts for e in holders(each))]))
    problems = transaction.release_early(entries, timeout)
    if any(entry.is_live and entry.info.kind == "graph" for entry in entries):
        raise as_error(name, problems)
    for entry in entries:  # a registration ends with its communicator
        entry.close()
    for ending in aborts.values() or [in_background(lambda: original(group))]:
        await_end(ending, name, timeout)


_patches = Patches(
    {
        (ProcessGroup, "shutdown"): functools.partial(_end, is_abort=False),
        (ProcessGroup, "abort"): functools.partial(_end, is_abort=True),
    }
)
