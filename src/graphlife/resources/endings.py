"""Ends process groups on threads, since NCCL takes no timeout, and ends none twice."""

import threading
import weakref
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup

from graphlife.core import events, faults
from graphlife.core.deadline import GRACE, Deadline, in_background
from graphlife.core.errors import DeadlineExceeded, summarize
from graphlife.devices.patches import Method
from graphlife.resources import groups

_endings = weakref.WeakKeyDictionary[ProcessGroup, Future[object] | None]()
_lock = threading.Lock()
_world_destroy: dict[Future[None], weakref.ref[Any]] = {}


def start(end: Method, group: ProcessGroup) -> Future[object]:
    """A group's first end, be it a destroy or an abort, stands for every later one.

    torch would make the second wait for it, and an abort would then pass NCCL a freed communicator.
    """
    name = groups.describe(group)

    def run() -> None:
        try:
            end(group)
        except BaseException as error:  # whoever waited for this may have given up
            with _lock:
                _endings[group] = None
            message = f"the end of {name} failed with {summarize(error)}"
            events.warning("group.unended", message, group=name, error=summarize(error))
            raise

    with _lock:
        if (ending := end_of(group)) is None:
            ending = _endings[group] = in_background(run)
    return ending


def end_of(group: ProcessGroup) -> Future[object] | None:
    """Running or done. One that has failed does not count, and may be tried again."""
    return _endings.get(group)


def was_begun(group: ProcessGroup) -> bool:
    return group in _endings


def start_world_destroy() -> Future[None]:
    """torch's own destroy of every group that it lists."""

    def run() -> None:
        faults.reach("shutdown.groups")
        # gloo's destructor waits for its collectives. Within torch's clean-up, it could leave the
        # rest of that to run after the deadline, on a world that has been made since.
        listed = list(dist.distributed_c10d._world.pg_map)
        dist.destroy_process_group()
        listed.clear()

    world = weakref.ref(dist.group.WORLD)
    destroying = in_background(run)
    _world_destroy.clear()
    _world_destroy[destroying] = world
    # A future that has failed holds the groups, through its traceback.
    destroying.add_done_callback(lambda done: _world_destroy.pop(done, None))
    return destroying


def running_world_destroy() -> Future[None] | None:
    """One that has outlasted its wait, unless another world exists or has been shut down since."""
    for destroying, world in _world_destroy.copy().items():
        if dist.group.WORLD in (None, world()):
            return destroying
    return None


def find_stall(among: Iterable[ProcessGroup], timeout: float) -> str | None:
    """Say whose own eager collectives do not end in time, if any. The device is not asked."""
    deadline = Deadline(max(timeout, GRACE))  # torch looks only ten times a second
    drains = {g: in_background(g._wait_for_pending_works) for g in among if end_of(g) is None}
    for group, draining in drains.items():
        if not deadline.wait(draining):
            return f"a collective on {groups.describe(group)} is still running after {timeout:g} s"
        if (error := draining.exception()) is not None:  # its default backend is not NCCL
            events.info("group.undrained", group=groups.describe(group), error=summarize(error))
    return None


def await_end(ending: Future[Any], name: str, timeout: float) -> None:
    if not Deadline(timeout).wait(ending):
        raise DeadlineExceeded(
            f"{name} has not ended after {timeout:g} s. NCCL waits for every graph that captured "
            "it: reset those that were made outside any CaptureSession. It may also wait for a "
            "peer: end the group on all its ranks."
        )
    ending.result()
