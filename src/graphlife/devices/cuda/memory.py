"""Device memory shared over CUDA IPC, and host words that kernels can reach.

It comes from the driver, not from torch, whose memory may sit in a graph's pool or, with
expandable segments, have no IPC handle at all.
"""

import ctypes
import functools
import mmap
from typing import NamedTuple, Self

import numpy as np

from graphlife.core.deadline import Deadline
from graphlife.core.errors import DeadlineExceeded
from graphlife.devices.cuda import native
from graphlife.devices.cuda.driver import call, cu, outside_capture
from graphlife.devices.cuda.streams import service_stream
from graphlife.devices.mailbox import HostMailbox

_ALL_BITS = 0xFFFFFFFF

OURS: set[int] = set()
"""Where each open region and mailbox starts. The ledger keeps them, so the audit need not."""


class Allocation(NamedTuple):
    address: int
    nbytes: int
    number: int


def allocations(addresses: list[int]) -> dict[int, Allocation]:
    """What each address is in, for those that the driver knows on any GPU or on the host."""
    names = ("RANGE_START_ADDR", "RANGE_SIZE", "BUFFER_ID")
    attributes = (getattr(cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}") for name in names)
    asked = np.array([*map(int, attributes)], np.int32)
    answers = np.zeros((len(addresses), len(asked)), np.int64)
    places = np.array(native.slots(answers.reshape(-1)), np.int64).reshape(answers.shape)
    ask = functools.partial(native.function("cuPointerGetAttributes", 4), 3, asked.ctypes.data)
    statuses = [*map(ask, native.slots(places), addresses)]
    return {
        address: Allocation(start, nbytes, number)
        for address, status, (start, nbytes, number) in zip(
            addresses, statuses, answers.tolist(), strict=True
        )
        if number and not status and 0 <= address - start < nbytes
    }


class IpcRegion:
    def __init__(self, index: int, address: int, handle: str, *, is_ours: bool) -> None:
        self.address = address
        self.handle = handle
        self._index = index
        self._is_ours = is_ours
        OURS.add(address)

    @classmethod
    def create(cls, index: int, nbytes: int, deadline: Deadline) -> Self:
        with outside_capture(index):
            address = int(call(cu.cuMemAlloc, nbytes))
            try:
                _fill(index, address, _ALL_BITS, nbytes // 4, deadline)
                handle = call(cu.cuIpcGetMemHandle, address)
            except BaseException:
                call(cu.cuMemFree, address)
                raise
        raw = ctypes.string_at(handle.getPtr(), cu.CU_IPC_HANDLE_SIZE)
        return cls(index, address, raw.hex(), is_ours=True)

    @classmethod
    def open(cls, index: int, handle: str) -> Self:
        parsed = cu.CUipcMemHandle()
        ctypes.memmove(parsed.getPtr(), bytes.fromhex(handle), cu.CU_IPC_HANDLE_SIZE)
        flags = cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        with outside_capture(index):
            address = int(call(cu.cuIpcOpenMemHandle, parsed, flags))
        return cls(index, address, handle, is_ours=False)

    def store(self, offset: int, word: int, deadline: Deadline) -> None:
        with outside_capture(self._index):
            _fill(self._index, self.address + offset, word, 1, deadline)

    def close(self) -> None:
        with outside_capture(self._index):
            call(cu.cuMemFree if self._is_ours else cu.cuIpcCloseMemHandle, self.address)
        OURS.discard(self.address)


def _fill(index: int, address: int, word: int, count: int, deadline: Deadline) -> None:
    stream = service_stream(index).cuda_stream
    call(cu.cuMemsetD32Async, address, word, count, stream)
    if not deadline.poll(lambda: cu.cuStreamQuery(stream)[0] != cu.CUresult.CUDA_ERROR_NOT_READY):
        raise DeadlineExceeded(f"waited {deadline.seconds:g} s in vain for a write on cuda:{index}")
    call(cu.cuStreamQuery, stream)


class MappedMailbox(HostMailbox):
    def __init__(self, index: int) -> None:
        super().__init__()
        self._index = index
        self._host = ctypes.addressof(self.error)
        with outside_capture(index):
            call(cu.cuMemHostRegister, self._host, mmap.PAGESIZE, cu.CU_MEMHOSTREGISTER_DEVICEMAP)
            self.address = int(call(cu.cuMemHostGetDevicePointer, self._host, 0))
        OURS.add(self.address)

    def close(self) -> None:
        with outside_capture(self._index):
            call(cu.cuMemHostUnregister, self._host)
        OURS.discard(self.address)
