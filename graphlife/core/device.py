"""What a transaction needs from a device. ``graphlife.devices`` supplies CUDA and the CPU."""

import copy
import ctypes
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import torch

from graphlife.core.deadline import GRACE, Deadline, in_background
from graphlife.core.errors import DeadlineExceeded

TRANSPORTS = ("peer", "host")
"""The kinds of memory that ranks can share, fastest first."""


class Launch(NamedTuple):
    """A kernel of a graph, with those of its arguments that are plain numbers."""

    kernel: str
    arguments: tuple[str, ...]


class GraphBackend(Protocol):
    """One graph on a device, from the start of its capture to its release."""

    is_external: bool
    """Whether other code has the graph too, so that its launches pass through hooks on it."""
    nbytes: int
    """The bytes by which its pool grew during its capture."""
    driver_nbytes: int
    """The other device memory taken meanwhile: the graph itself, and channels that it opened."""

    @property
    def pool(self) -> object:
        """The memory pool that it allocates in. It may be unknown until the capture ends."""

    def begin(self) -> None:
        """Start to capture. If this raises, nothing is left to undo."""

    def end(self) -> Callable[[], None]:
        """End the capture and return its replay function. If this raises, `abort` follows."""

    def nccl_arguments(self) -> set[int] | None:
        """Return the addresses that it passes to NCCL's kernels, or None if that is unknown."""

    def launches(self) -> list[Launch]:
        """Return its kernels in order. On a GPU, only the audit has them read."""

    def abort(self) -> None:
        """Stop the capture in whatever state it is, and repair what its failure left behind."""

    def reset(self) -> None:
        """Destroy the finished graph."""


class IpcBuffer(Protocol):
    """Memory that several processes map. A new one has every bit set."""

    @property
    def handle(self) -> str:
        """The string that another process passes to `Transport.attach`."""

    def store(self, offset: int, word: int, deadline: Deadline) -> None:
        """Write 32 bits, and wait until they have arrived."""

    def close(self) -> None: ...


class Transport(Protocol):
    """A kind of memory that ranks can share."""

    granularity: int
    """The size of an export must be a multiple of this."""

    def export(self, nbytes: int, deadline: Deadline) -> IpcBuffer: ...

    def attach(self, handle: str) -> IpcBuffer: ...


class StatusFlags(Protocol):
    """Memory that both host and kernels reach, without either waiting for the other.

    Attributes:
        own_call: Describes the call that set ``error``. It is written first.
        peer_call: Describes the peer's call, if it was another.
    """

    error: ctypes.c_uint32
    cancel: ctypes.c_uint32
    own_call: ctypes.Array[ctypes.c_char]
    peer_call: ctypes.Array[ctypes.c_char]

    def close(self) -> None: ...


class StreamWriter(Protocol):
    """Has a device write words of host memory. No call waits for it."""

    def is_capturing(self) -> bool:
        """As `Device.is_capturing`, but cheap enough for every replay."""

    def stream(self) -> int:
        """Return the current stream's handle."""

    def write(self, stream: int, position: int, word: int) -> bool:
        """Write it once the stream's work so far is done. Return False on an error."""


class Device(Protocol):
    name: torch.device
    transports: Mapping[str, Transport]
    """By the names in `TRANSPORTS`."""
    capacity: int
    """Its total memory, in bytes."""

    def new_graph(self, name: str, pool: object, scope: Hashable, timeout: float) -> GraphBackend:
        """Return a graph to capture into ``pool``. ``scope`` tells its session from others."""

    def new_pool(self) -> object:
        """Return a pool for several graphs to share."""

    def is_capturing(self) -> bool:
        """Return whether work issued by this thread now would be captured instead of run."""

    def setting_up(self) -> AbstractContextManager[object]:
        """Return a context that allows calls which a capture forbids, such as ``cudaMalloc``."""

    def stream(self) -> int:
        """Return the current stream's handle. It says nothing about which session is open."""

    def is_stream_idle(self) -> bool:
        """Return whether the work on the current stream is done. It never waits."""

    def wait_stream(self, stream: int) -> None:
        """Make work issued from now on wait for the work queued on ``stream``."""

    def synchronize(self, deadline: Deadline) -> None:
        """Wait for all work. Raises `DeadlineExceeded` or `DeviceLost`."""

    def collect_garbage(self) -> None:
        """Run the collector, so that no dead graph is left to be destroyed during a capture."""

    def allocate(self, nbytes: int) -> torch.UntypedStorage:
        """Allocate ordinary memory, outside any graph's pool, even during a capture."""

    def record_stream(self, tensor: torch.Tensor) -> None:
        """Once ``tensor`` is freed, reuse it only after the current stream's work is done."""

    def reserved_bytes(self) -> int:
        """Return the bytes that torch's allocator has reserved; zero if it keeps no count."""

    def reclaim(self) -> None:
        """Return cached memory, that of destroyed graphs included, to the system."""

    def generators(self) -> tuple[torch.Generator, ...]:
        """Return the default generators that work on this device draws from."""

    def save_stream(self) -> Callable[[], None]:
        """Return a function that makes the current stream current again."""

    def flags(self) -> StatusFlags: ...

    def stream_writer(self, words: "ctypes.Array[ctypes.c_uint32]") -> StreamWriter: ...

    def fault(self) -> str | None:
        """Return the error that has ended its context, if any. A hung driver may block this."""


def synchronize_on_thread(device: Device, deadline: Deadline) -> None:
    """Synchronize a device that may be hung. It costs a thread, which a capture cannot afford.

    While any thread waits for a hung device to free memory, as NCCL does when it destroys a group,
    the driver blocks the calls of all other threads, even those that only poll.
    """
    thread_deadline = copy.copy(deadline)
    future = in_background(lambda: device.synchronize(thread_deadline))
    if not Deadline(deadline.remaining + GRACE).wait(future):
        thread_deadline.seconds = 0  # Ctrl-C cuts only the main thread's deadlines
        raise DeadlineExceeded(
            f"{device.name} is still busy after {deadline.seconds:g} s, or its driver does not "
            "answer. Stop the kernel that it waits for, or restart the process."
        )
    if isinstance(error := future.exception(), DeadlineExceeded):
        raise copy.copy(error)  # the original would keep every caller's frame in a cycle
    future.result()
