"""Destroys or aborts process groups with a timeout, and releases the graphs that use them first.

NCCL blocks a destroy or abort while a graph that captured the group is alive. If the device hangs,
groups are aborted. If a destroy or abort then does not finish, NCCL's state is unknown, so that
call and all later ones raise `failure`.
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
"""Why this process can no longer destroy or abort a group, if so."""

_groups_of: dict[Entry, weakref.WeakSet[ProcessGroup]] = {}
_started: weakref.WeakKeyDictionary[ProcessGroup, Future[object]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def release_before_destroy(entry: Entry, used: Iterable[ProcessGroup]) -> None:
    """Have a destroy or abort of ``used`` (by default the world group) release ``entry`` first."""
    unpatch = _patches.apply()
    _groups_of[entry] = weakref.WeakSet(used)
    entry.on_close += (lambda: _groups_of.pop(entry), unpatch)


def dependents(group: ProcessGroup | None = None) -> list[Entry]:
    """Return the entries that must be released before ``group``, or before any group."""
    is_default = group is not None and group is dist.group.WORLD
    pairs = _groups_of.copy().items()
    return [e for e, used in pairs if group is None or group in used or (is_default and not used)]


def devices_of(entries: Iterable[Entry]) -> set[Device]:
    return {scope.device for scope in scopes_of(entries)}


def is_ending(group: ProcessGroup) -> bool:
    """Return whether graphlife has begun, or finished, to destroy or abort ``group``."""
    return group in _started


def abort_all(why: str) -> dict[ProcessGroup, Future[object]]:
    """Start to abort all NCCL groups. Their kernels stop now; the futures wait for their graphs."""
    return {} if failure else {g: _abort_hung(g, why) for g in groups.nccl_backends()}


def destroy_all(timeout: float) -> None:
    """Run ``destroy_process_group()``, and wait for at most ``timeout``."""

    def destroy() -> None:
        faults.reach("shutdown.groups")
        # gloo's destructor waits for its collectives, so it must run after torch's clean-up.
        listed = _torch_compat.process_groups()
        dist.destroy_process_group()
        listed.clear()

    _wait([_in_background(destroy)], "the process groups", timeout)


def fail_permanently(why: str) -> GraphlifeError:
    """Refuse every destroy and abort from now on, and return the error that says so."""
    global failure
    if failure is None:
        failure = f"{why}. No group can be destroyed or aborted safely now: restart the process."
        _keep_patches()
        events.error("group.unended", failure)
    return GraphlifeError(failure)


def _abort_hung(group: ProcessGroup, why: str) -> Future[object]:
    _keep_patches()
    if not is_ending(group):
        name = groups.describe(group)
        events.warning("group.aborted", f"aborting {name}, because {why}.", group=name)
    return _start_abort(group)


def _start_abort(group: ProcessGroup) -> Future[object]:
    """Start to abort ``group``, in a way that does not block the aborts of other groups.

    ``nccl2`` aborts under a lock that a group shares with all that were split from it. So it gets
    two steps: after ``ncclGroupStart`` an abort only sets a flag, and ``ncclGroupEnd``, which
    blocks the driver until every kernel has stopped, is called once they have.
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
    """Return whether any session is capturing. A wait for the device would invalidate that."""
    return any(inner.capture for root in list(roots) for inner in root.tree())


@functools.cache
def _keep_patches() -> None:
    """Keep the patches for good: torch still lists the groups that `_start` has freed."""
    _patches.apply()


def _start(destroy_or_abort: Method, group: ProcessGroup) -> Future[object]:
    """Destroy or abort ``group``, unless that has begun: NCCL would get a freed communicator."""
    with _lock:
        if group not in _started:
            _started[group] = _in_background(lambda: destroy_or_abort(group))
        return _started[group]


def _in_background(call: Callable[[], object]) -> Future[object]:
    """Run ``call`` on a thread, since NCCL takes no timeout."""
    gpus = _torch_compat.gpus_in_use()

    def run() -> object:
        if gpus:  # a new thread starts on GPU 0, where NCCL would make a context
            torch.cuda.set_device(gpus[0])
        return call()

    return in_background(run)


def _wait(futures: Iterable[Future[object]], name: str, timeout: float) -> None:
    deadline = Deadline(timeout)
    for future in futures:
        if not deadline.wait(future):
            raise fail_permanently(
                f"the destroy or abort of {name} hit its timeout of {timeout:g} s. NCCL waits for "
                "every graph that captured a group, also one made outside any CaptureSession, and "
                "a back end may wait for a peer that is still using it"
            )
        if (error := future.exception()) is not None:
            raise fail_permanently(
                f"the teardown of {name} failed with {summarize(error)}"
            ) from error


def _release(entries: list[Entry], name: str, timeout: float) -> None:
    first = f"{entries[0].info.kind} {entries[0].info.name!r} of {entries[0].info.owner!r}"
    more = f" and {len(entries) - 1} more" if len(entries) > 1 else ""
    message = f"releasing {first}{more} to tear down {name}. Call graphlife.shutdown() first."
    events.warning("group.ending", message, group=name, serials=[e.serial for e in entries])
    problems = transaction.release_early(entries, timeout)
    if any(entry.is_live and entry.info.kind == "graph" for entry in entries):
        cause = str(problems[0]).rstrip(".") if problems else "another call is releasing them"
        raise fail_permanently(
            f"the graphs that use {name} could not be released, because of {cause}"
        )
    for entry in entries:  # a registration that is left is freed with its communicator
        entry.close()


@shielded
def _tear_down(original: Method, group: ProcessGroup, is_abort: bool) -> None:
    """Abort groups if the device is hung, release their graphs, then destroy or finish aborting."""
    name, users = groups.describe(group), dependents(group) or dependents()
    timeout = max((scope.timeout for scope in scopes_of(users)), default=DEFAULT_TIMEOUT)
    devices = set() if _is_capturing() else devices_of(users)
    why = f"the device is still busy after {timeout:g} s"
    futures = {}
    if is_abort:
        futures[group] = _start_abort(group)
    elif hangs.device_is_busy(devices, timeout):
        futures[group] = _abort_hung(group, why)
    # As NCCL frees a group's memory, it waits for the kernels of all other groups too.
    if futures and hangs.device_is_hung(devices, timeout):
        futures |= abort_all(why)
    if entries := list(dict.fromkeys(e for each in (group, *futures) for e in dependents(each))):
        _release(entries, name, timeout)
    _wait(futures.values() or [_start(original, group)], name, timeout)


def _destroy_or_abort(original: Method, group: ProcessGroup, *, is_abort: bool) -> None:
    if failure is not None:
        raise GraphlifeError(failure)
    entries = dependents(group)
    if not (entries or is_ending(group) or (dependents() and group in groups.nccl_backends())):
        original(group)
        return
    for scope in scopes_of(entries):
        scope.require_no_capture(f"destroy or abort {groups.describe(group)}")
    try:
        _tear_down(original, group, is_abort)
    except BaseException:  # also a Ctrl-C that was deferred until the group was freed
        _keep_patches()
        raise


_patches = Patches(
    {
        (ProcessGroup, "shutdown"): functools.partial(_destroy_or_abort, is_abort=False),
        (ProcessGroup, "abort"): functools.partial(_destroy_or_abort, is_abort=True),
    }
)
