"""What a transaction needs from a device. ``graphlife.devices`` supplies CUDA and the CPU."""

import copy
import ctypes
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from graphlife.core.deadline import GRACE, Deadline, in_background
from graphlife.core.errors import DeadlineExceeded

TRANSPORTS = ("peer", "host")
"""The fastest first."""


class GraphBackend(Protocol):
    """One graph on a device, from the start of its capture to its release."""

    nbytes: int
    """What its capture made the allocator reserve."""
    driver_nbytes: int
    """What else the device lost meanwhile: the graph itself, and channels that it opened."""

    @property
    def pool(self) -> object:
        """Where it allocates. It may be known only once the capture has ended."""

    def begin(self) -> None:
        """Start to capture. If this raises, nothing is left to undo."""

    def end(self) -> Callable[[], None]:
        """Finish the capture and return what replays it. If this raises, `abort` follows."""

    def nccl_arguments(self) -> set[int]:
        """Return the addresses that the finished graph passes to NCCL's kernels."""

    def abort(self) -> None:
        """Stop the capture in whatever state it is, and repair what its failure left behind."""

    def reset(self) -> None:
        """Destroy the finished graph."""


class IpcBuffer(Protocol):
    """Memory that several processes map. A new one has every bit set."""

    @property
    def handle(self) -> str:
        """What another process passes to `Device.attach`."""

    def store(self, offset: int, word: int, deadline: Deadline) -> None:
        """Write 32 bits, and wait until they have arrived."""

    def close(self) -> None: ...


class Transport(Protocol):
    """A kind of memory that ranks can share."""

    granularity: int
    """What the size of an export must be a multiple of."""

    def export(self, nbytes: int, deadline: Deadline) -> IpcBuffer: ...

    def attach(self, handle: str) -> IpcBuffer: ...


class StatusFlags(Protocol):
    """Two words that both host and kernels reach, without either waiting for the other."""

    error: ctypes.c_uint32
    cancel: ctypes.c_uint32

    def close(self) -> None: ...


class Device(Protocol):
    name: torch.device
    transports: Mapping[str, Transport]
    """By the names in `TRANSPORTS`."""
    capacity: int
    """All the bytes that it has."""

    def new_graph(self, pool: object, scope: Hashable, timeout: float) -> GraphBackend:
        """Return a graph to capture into ``pool``. ``scope`` tells its session from others."""

    def is_capturing(self) -> bool:
        """Whether work issued by this thread now would be recorded instead of run."""

    def setting_up(self) -> AbstractContextManager[object]:
        """While entered, calls that a running capture forbids, such as allocations, are let by."""

    def stream(self) -> int:
        """The queue that work issued now goes to. It identifies no owner."""

    def wait_stream(self, stream: int) -> None:
        """Make work issued from now on wait for what ``stream`` holds."""

    def synchronize(self, deadline: Deadline) -> None:
        """Wait for all work. Raises `DeadlineExceeded` or `DeviceLost`."""

    def collect_garbage(self) -> None:
        """Run the collector, so that no dead graph is left to be destroyed during a capture."""

    def allocate(self, nbytes: int) -> torch.UntypedStorage:
        """Ordinary memory, even during a capture: it belongs to no graph's pool."""

    def record_stream(self, tensor: torch.Tensor) -> None:
        """Once ``tensor`` is freed, reuse it only after the current stream's work is done."""

    def reserved_bytes(self) -> int:
        """What torch's allocator holds; zero if it keeps no count."""

    def reclaim(self) -> None:
        """Hand cached memory, that of dead graphs included, back to the system."""

    def save_random_state(self) -> Callable[[], None]:
        """Return what puts the default generators back to where they are now."""

    def save_stream(self) -> Callable[[], None]:
        """Return what makes the current stream current again."""

    def flags(self) -> StatusFlags: ...


def synchronize_on_thread(device: Device, deadline: Deadline) -> None:
    """For a device that may be stuck. It costs a thread, which a capture cannot afford.

    While any thread waits for such a device to free memory, as NCCL does when it ends a group,
    the driver holds up the calls of all others, even those that only poll.
    """
    its_own = copy.copy(deadline)
    asking = in_background(lambda: device.synchronize(its_own))
    if not Deadline(deadline.remaining + GRACE).wait(asking):
        its_own.seconds = 0  # Ctrl-C cuts only the main thread's deadlines
        raise DeadlineExceeded(
            f"{device.name} is still busy after {deadline.seconds:g} s, or its driver does not "
            "answer. Stop the kernel that it waits for, or restart the process."
        )
    if isinstance(error := asking.exception(), DeadlineExceeded):
        raise copy.copy(error)  # the future's own would keep every caller's frame in a cycle
    asking.result()
