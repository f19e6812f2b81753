"""Finds the channels that broke in work that nothing has checked since, such as a last replay.

A replay returns before its kernels have run, so the next call normally reports their failure.
"""

from collections.abc import Iterable

from graphlife.core.deadline import GRACE, Deadline
from graphlife.core.device import synchronize_on_thread
from graphlife.core.errors import ChannelBroken, DeadlineExceeded
from graphlife.core.findings import Finding
from graphlife.core.ledger import Entry
from graphlife.core.scope import Scope


def findings(scope: Scope) -> list[Finding]:
    """Wait for the device, and return a finding for each broken channel in ``scope``."""
    if not (channels := list(scope.shared_entries)):
        return []
    unfinished = None
    is_capturing = scope.device.is_capturing() or any(s.capture for s in scope.root.tree())
    if not is_capturing:  # a wait would invalidate the capture
        unfinished = _wait(scope, Deadline(scope.timeout))
        if isinstance(unfinished, DeadlineExceeded):
            for entry in channels:  # a kernel that hung then reports which peer it waited for
                entry.stop_waiting()
            unfinished = _wait(scope, Deadline(GRACE))
    errors = ((entry.info, _fault(entry) or unfinished) for entry in channels)
    return [
        Finding("broken", info.owner, "", None, info.name, info.nbytes, True, error.args[0], True)
        for info, error in errors
        if error is not None
    ]


def unreported_faults(entries: Iterable[Entry], deadline: Deadline) -> list[ChannelBroken]:
    """Wait for the device, and return the faults of these entries that the program has not had.

    Call it before they are released, and raise the faults. The release reports a failed wait.
    """
    channels = [entry for entry in entries if entry.ranks and not entry.has_raised]
    scopes = {
        entry.scope.device: entry.scope for entry in channels if isinstance(entry.scope, Scope)
    }
    for scope in scopes.values():
        _wait(scope, deadline)
    faults = []
    for entry in channels:
        # A hung device has all channels cancelled. One that names no peer had no call running.
        if (fault := _fault(entry)) and not (entry.is_cancelled and fault.rank is None):
            entry.has_raised = True
            faults.append(fault)
    return faults


def _wait(scope: Scope, deadline: Deadline) -> RuntimeError | None:
    try:
        for device in scope.devices:
            synchronize_on_thread(device, deadline)
    except RuntimeError as error:
        return error.with_traceback(None)
    return None


def _fault(entry: Entry) -> ChannelBroken | None:
    """Return what the entry's check raises. This does not count as raising it to the program."""
    has_raised = entry.has_raised
    try:
        entry.check()
    except ChannelBroken as error:
        return error.with_traceback(None)
    finally:
        entry.has_raised = has_raised
    return None
