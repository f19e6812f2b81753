"""Capture streams, lent to one pool or scope at a time.

torch keys two things by stream. One is cuBLAS's scratch, which graphs that may run at once must
not share. The other is a pool's free blocks, which graphs in one pool are meant to share. Streams
are reused and never destroyed, because torch may keep the scratch of each for good.
"""

import functools
import threading
from collections.abc import Hashable

import torch

from graphlife import _torch_compat
from graphlife.core.deadline import Deadline
from graphlife.core.errors import DeadlineExceeded
from graphlife.devices.cuda.driver import call, cu, new_stream


def as_stream(index: int, handle: int) -> torch.cuda.Stream:
    if not handle:
        return torch.cuda.default_stream(index)
    return torch.cuda.ExternalStream(handle, device=index)


_known: dict[tuple[int, int], torch.cuda.Stream] = {}


def current_stream(index: int) -> torch.cuda.Stream:
    """Return ``torch.cuda.current_stream()`` from a cache, as it is slow for so many graphs."""
    key = index, _torch_compat.current_raw_stream(index)
    if key not in _known:
        _known[key] = torch.cuda.current_stream(index)
    return _known[key]


@functools.cache
def service_stream(index: int) -> torch.cuda.Stream:
    """Return the stream for set-up that must stay out of a running capture."""
    return as_stream(index, new_stream(index))


def await_service(index: int, deadline: Deadline, what: str) -> None:
    """Wait for the service stream. The caller is `outside_capture`."""
    stream = service_stream(index).cuda_stream
    if not deadline.poll(lambda: cu.cuStreamQuery(stream)[0] != cu.CUresult.CUDA_ERROR_NOT_READY):
        raise DeadlineExceeded(f"{what} on cuda:{index} timed out after {deadline.seconds:g} s")
    call(cu.cuStreamQuery, stream)


class CaptureStreams:
    def __init__(self, index: int) -> None:
        self._index = index
        self._lock = threading.Lock()
        self._free: list[torch.cuda.Stream] = []
        self._lent: dict[Hashable, tuple[torch.cuda.Stream, int]] = {}

    def borrow(self, key: Hashable) -> torch.cuda.Stream:
        with self._lock:
            stream, users = self._lent.get(key) or (self._spare(), 0)
            self._lent[key] = (stream, users + 1)
            return stream

    def give_back(self, key: Hashable) -> None:
        with self._lock:
            stream, users = self._lent.pop(key)
            if users > 1:
                self._lent[key] = (stream, users - 1)
            else:
                self._free.append(stream)

    def _spare(self) -> torch.cuda.Stream:
        if self._free:
            return self._free.pop()
        return as_stream(self._index, new_stream(self._index))
