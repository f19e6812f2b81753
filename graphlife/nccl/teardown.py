"""Destroys and aborts process groups under a deadline, after the graphs that hold them.

One fault gets a recovery: if the device hangs, groups are aborted. If a destroy or abort then
does not finish, nobody knows NCCL's state, so that call and all later ones raise `failure`.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from graphlife import _torch_compat
from graphlife.core import events, faults, transaction
from graphlife.core.deadline import DEFAULT_TIMEOUT, LONGEST_TIMEOUT, Deadline, in_background
from graphlife.core.device import Device
from graphlife.core.errors import GraphlifeError, summarize
from graphlife.core.interrupts import shielded
from graphlife.core.ledger import Entry
from graphlife.core.patches import Method, Patches
from graphlife.core.scope import roots, scopes_of
from graphlife.nccl import groups, hangs

failure: str | None = None
"""Why this process can end no more groups, if so."""

_first: dict[Entry, weakref.WeakSet[ProcessGroup]] = {}
_ends: weakref.WeakKeyDictionary[ProcessGroup, Future[object]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def release_before_destroy(entry: Entry, held: Iterable[ProcessGroup]) -> None:
    """Release ``entry`` before any of ``held`` ends; if it is empty, before the default group."""
    unpatch = _patches.apply()
    _first[entry] = weakref.WeakSet(held)
    entry.on_close += (lambda: _first.pop(entry), unpatch)


def holders(group: ProcessGroup | None = None) -> list[Entry]:
    """Return what must be released before ``group``, or before any."""
    is_default = group is not None and group is dist.group.WORLD
    pairs = _first.copy().items()
    return [e for e, held in pairs if group is None or group in held or (is_default and not held)]


def devices_of(entries: Iterable[Entry]) -> set[Device]:
    return {scope.device for scope in scopes_of(entries)}


def is_ending(group: ProcessGroup) -> bool:
    """Return whether graphlife has begun, or finished, to destroy or abort ``group``."""
    return group in _ends


def abort_all(why: str) -> dict[ProcessGroup, Future[object]]:
    """Stop the kernels of all NCCL groups now. A future ends once its group's graphs are gone."""
    return {} if failure else {group: _abort(group, why) for group in groups.nccl_backends()}


def destroy_all(timeout: float) -> None:
    """Run ``destroy_process_group()``, and wait for at most ``timeout``."""

    def destroy() -> None:
        faults.reach("shutdown.groups")
        # gloo's destructor waits for its collectives, so it must run after torch's clean-up.
        listed = _torch_compat.process_groups()
        dist.destroy_process_group()
        listed.clear()

    _wait([_in_background(destroy)], "the process groups", timeout)


def give_up(why: str) -> GraphlifeError:
    """Refuse to end any group from now on, and return the error that says so."""
    global failure
    if failure is None:
        failure = f"{why}. No process group can be ended safely any more: restart the process."
        _keep_patches()
        events.error("group.unended", failure)
    return GraphlifeError(failure)


def _abort(group: ProcessGroup, why: str) -> Future[object]:
    _keep_patches()
    if not is_ending(group):
        name = groups.describe(group)
        events.warning("group.aborted", f"aborting {name}, because {why}.", group=name)
    return _start_abort(group)


def _start_abort(group: ProcessGroup) -> Future[object]:
    """Stop the group's kernels now, and let no wait of this abort hold up another group's.

    ``nccl2`` aborts under a lock that a group shares with all that were split from it. Within an
    NCCL group, an abort only raises a flag. The rest, which blocks the driver until every kernel
    has stopped, is put off until they have.
    """
    abort = _patches.original(ProcessGroup, "abort")
    if not groups.is_nccl2(groups.nccl_backends().get(group)):
        return _start(abort, group)
    devices = set() if _is_capturing() else hangs.gpus_in_use()

    def abort_in_two_steps(group: ProcessGroup) -> None:
        with _torch_compat.nccl_group():
            abort(group)
            hangs.device_is_busy(devices, LONGEST_TIMEOUT)

    return _start(abort_in_two_steps, group)


def _is_capturing() -> bool:
    """A wait for the device would spoil a running capture."""
    return any(inner.capture for root in list(roots) for inner in root.tree())


@functools.cache
def _keep_patches() -> None:
    """Keep the wrappers for good, since torch still lists groups that `_start` has ended."""
    _patches.apply()


def _start(end: Method, group: ProcessGroup) -> Future[object]:
    """Destroy or abort ``group``, unless that has begun: NCCL would get a freed communicator."""
    with _lock:
        if group not in _ends:
            _ends[group] = _in_background(lambda: end(group))
        return _ends[group]


def _in_background(end: Callable[[], object]) -> Future[object]:
    """NCCL takes no timeout. A new thread starts on GPU 0, where NCCL would make a context."""
    gpus = _torch_compat.gpus_in_use()

    def run() -> object:
        if gpus:
            torch.cuda.set_device(gpus[0])
        return end()

    return in_background(run)


def _wait(ends: Iterable[Future[object]], name: str, timeout: float) -> None:
    deadline = Deadline(timeout)
    for end in ends:
        if not deadline.wait(end):
            raise give_up(
                f"{name} did not end within the timeout of {timeout:g} s. NCCL waits for every "
                "graph that captured a group, also one made outside any CaptureSession, and a back "
                "end may wait for a peer that is still using it"
            )
        if (error := end.exception()) is not None:
            raise give_up(f"the end of {name} failed with {summarize(error)}") from error


def _release(entries: list[Entry], name: str, timeout: float) -> None:
    first = f"{entries[0].info.kind} {entries[0].info.name!r} of {entries[0].info.owner!r}"
    more = f" and {len(entries) - 1} more" if len(entries) > 1 else ""
    message = f"releasing {first}{more}, since {name} is ending. Call graphlife.shutdown() first."
    events.warning("group.ending", message, group=name, serials=[e.serial for e in entries])
    problems = transaction.release_early(entries, timeout)
    if any(entry.is_live and entry.info.kind == "graph" for entry in entries):
        cause = str(problems[0]).rstrip(".") if problems else "another call is releasing them"
        raise give_up(f"the graphs that hold {name} could not be released, because of {cause}")
    for entry in entries:  # a registration ends with its communicator
        entry.close()


@shielded
def _end_in_order(original: Method, group: ProcessGroup, is_abort: bool) -> None:
    """Abort what hangs the device, release the graphs of all that ends, then wait for the end."""
    name, held = groups.describe(group), holders(group) or holders()
    timeout = max((scope.timeout for scope in scopes_of(held)), default=DEFAULT_TIMEOUT)
    devices = set() if _is_capturing() else devices_of(held)
    why = f"the device is still busy after {timeout:g} s"
    ends = {}
    if is_abort:
        ends[group] = _start_abort(group)
    elif hangs.device_is_busy(devices, timeout):
        ends[group] = _abort(group, why)
    # As NCCL frees a group's memory, it waits for the kernels of all other groups too.
    if ends and hangs.device_is_hung(devices, timeout):
        ends |= abort_all(why)
    if entries := list(dict.fromkeys(e for each in (group, *ends) for e in holders(each))):
        _release(entries, name, timeout)
    _wait(ends.values() or [_start(original, group)], name, timeout)


def _end(original: Method, group: ProcessGroup, *, is_abort: bool) -> None:
    if failure is not None:
        raise GraphlifeError(failure)
    entries = holders(group)
    if not (entries or is_ending(group) or (holders() and group in groups.nccl_backends())):
        original(group)
        return
    for scope in scopes_of(entries):
        scope.require_no_capture(f"end {groups.describe(group)}")
    try:
        _end_in_order(original, group, is_abort)
    except BaseException:  # also a Ctrl-C that was held back until the group had ended
        _keep_patches()
        raise


_patches = Patches(
    {
        (ProcessGroup, "shutdown"): functools.partial(_end, is_abort=False),
        (ProcessGroup, "abort"): functools.partial(_end, is_abort=True),
    }
)
