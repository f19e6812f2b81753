"""The two kinds of memory that GPUs share: each other's, over CUDA IPC, and the host's.

Both come from the driver, not from torch, whose memory may sit in a graph's pool or, with
expandable segments, have no IPC handle at all.
"""

import contextlib
import ctypes
import mmap

import attrs

from graphlife.core.deadline import Deadline
from graphlife.core.errors import HandleGone
from graphlife.devices.cpu.memory import SharedBuffer
from graphlife.devices.cuda.driver import DriverError, call, cu, outside_capture
from graphlife.devices.cuda.memory import OURS, register_host, unregister_host
from graphlife.devices.cuda.streams import await_service, service_stream

_ALL_BITS = 0xFFFFFFFF


class PeerBuffer:
    """GPU memory that is shared by CUDA IPC. ``local`` is for what only this rank reads."""

    def __init__(self, index: int, address: int, handle: str, *, is_ours: bool) -> None:
        self.address = self.local = address
        self.handle = handle
        self._index = index
        self._is_ours = is_ours
        OURS.add(address)

    def store(self, offset: int, word: int, deadline: Deadline) -> None:
        _fill(self._index, self.address + offset, word, 1, deadline)

    def close(self) -> None:
        _free(self._index, self.address, is_ours=self._is_ours)


@attrs.define
class PeerMemory:
    index: int
    # A smaller allocation shares its block with others, and a peer would map and keep them all.
    granularity: int = 2 << 20

    def export(self, nbytes: int, deadline: Deadline) -> PeerBuffer:
        with contextlib.ExitStack() as undo, outside_capture(self.index):
            address = _allocate(self.index, nbytes, deadline, undo)
            handle = call(cu.cuIpcGetMemHandle, address)
            undo.pop_all()
        raw = ctypes.string_at(handle.getPtr(), cu.CU_IPC_HANDLE_SIZE)
        return PeerBuffer(self.index, address, raw.hex(), is_ours=True)

    def attach(self, handle: str) -> PeerBuffer:
        parsed = cu.CUipcMemHandle()
        ctypes.memmove(parsed.getPtr(), bytes.fromhex(handle), cu.CU_IPC_HANDLE_SIZE)
        flags = cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        with outside_capture(self.index):
            try:
                address = int(call(cu.cuIpcOpenMemHandle, parsed, flags))
            except DriverError as error:
                if "_INVALID_" in error.args[0]:
                    raise HandleGone(error.args[0]) from error
                raise
        return PeerBuffer(self.index, address, handle, is_ours=False)


class HostBuffer:
    """Page-locked shared memory. ``local`` is a GPU page for what only this rank reads."""

    def __init__(self, index: int, shared: SharedBuffer, local: int = 0) -> None:
        self.address = register_host(index, shared.address, len(shared.memory))
        self.local = local
        self.handle = shared.handle
        self.store = shared.store
        self._index = index
        self._shared = shared

    def close(self) -> None:
        if self.address:
            unregister_host(self._index, self._shared.address, self.address)
            self.address = 0
        if self.local:
            _free(self._index, self.local)
            self.local = 0
        self._shared.close()


@attrs.define
class HostMemory:
    index: int
    granularity: int = mmap.PAGESIZE

    def export(self, nbytes: int, deadline: Deadline) -> HostBuffer:
        with contextlib.ExitStack() as undo:
            shared = undo.enter_context(contextlib.closing(SharedBuffer.create(nbytes)))
            local = _allocate(self.index, mmap.PAGESIZE, deadline, undo)
            buffer = HostBuffer(self.index, shared, local)
            undo.pop_all()
        return buffer

    def attach(self, handle: str) -> HostBuffer:
        with contextlib.ExitStack() as undo:
            shared = undo.enter_context(contextlib.closing(SharedBuffer.open(handle)))
            buffer = HostBuffer(self.index, shared)
            undo.pop_all()
        return buffer


def _allocate(index: int, nbytes: int, deadline: Deadline, undo: contextlib.ExitStack) -> int:
    with outside_capture(index):
        address = int(call(cu.cuMemAlloc, nbytes))
    OURS.add(address)
    undo.callback(_free, index, address)
    _fill(index, address, _ALL_BITS, nbytes // 4, deadline)
    return address


def _free(index: int, address: int, *, is_ours: bool = True) -> None:
    with outside_capture(index):
        call(cu.cuMemFree if is_ours else cu.cuIpcCloseMemHandle, address)
    OURS.discard(address)


def _fill(index: int, address: int, word: int, count: int, deadline: Deadline) -> None:
    with outside_capture(index):
        call(cu.cuMemsetD32Async, address, word, count, service_stream(index).cuda_stream)
        await_service(index, deadline, "a write")
