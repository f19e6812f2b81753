"""Ends process groups on threads, since NCCL takes no timeout, and destroys none twice."""

import threading
import weakref
from concurrent.futures import Future
from typing import Any

from torch.distributed import ProcessGroup

from graphlife.core import events
from graphlife.core.deadline import GRACE, Deadline, in_background
from graphlife.core.errors import DeadlineExceeded, summarize
from graphlife.devices.patches import Method
from graphlife.resources import groups

_destroys: weakref.WeakKeyDictionary[ProcessGroup, Future[object]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def start(end: Method, group: ProcessGroup, *, is_abort: bool) -> Future[object]:
    """Once a destroy has begun, it stands for every later end.

    torch would make an abort wait for it, and then pass NCCL the communicator that it has freed.
    """
    with _lock:
        if (earlier := destroy_of(group)) is not None:
            return earlier
        ending: Future[object] = in_background(lambda: end(group))
        if is_abort:
            _destroys.pop(group, None)
        else:
            _destroys[group] = ending
    return ending


def destroy_of(group: ProcessGroup) -> Future[object] | None:
    """Running or done. One that has failed may be tried again."""
    ending = _destroys.get(group)
    return None if ending is None or (ending.done() and ending.exception()) else ending


def drains(group: ProcessGroup, timeout: float) -> bool:
    """Whether the group's own eager collectives end in time. The device is not asked."""
    draining = in_background(group._wait_for_pending_works)
    if not Deadline(max(timeout, GRACE)).wait(draining):  # torch looks only ten times a second
        return False
    if (error := draining.exception()) is not None:  # its default backend is not NCCL
        events.info("group.undrained", group=groups.describe(group), error=summarize(error))
    return True


def await_end(ending: Future[Any], name: str, timeout: float) -> None:
    if not Deadline(timeout).wait(ending):
        raise DeadlineExceeded(
            f"{name} has not ended after {timeout:g} s. NCCL waits for every graph that captured "
            "it: reset those that were made outside any CaptureSession. It may also wait for a "
            "peer: end the group on all its ranks."
        )
    ending.result()
