"""What the driver knows of an address, and host memory that kernels can reach."""

import ctypes
import mmap
from collections.abc import Iterable
from typing import NamedTuple

from graphlife.devices.cuda import native
from graphlife.devices.cuda.driver import call, cu, outside_capture
from graphlife.devices.status_flags import HostFlags

OURS: set[int] = set()
"""The addresses of channels' buffers and flags. The ledger keeps them, so the audit need not."""

_RANGE_ATTRIBUTES = (ctypes.c_int * 3)(
    *(
        int(getattr(cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}"))
        for name in ("RANGE_START_ADDR", "RANGE_SIZE", "BUFFER_ID")
    )
)


class Allocation(NamedTuple):
    address: int
    nbytes: int
    number: int


def allocations(addresses: Iterable[int]) -> dict[int, Allocation]:
    """Return what each address is in, if the driver knows it on any GPU or on the host."""
    ask, found = native.function("cuPointerGetAttributes", 4), {}
    answer = (ctypes.c_int64 * 3)()
    places = (ctypes.c_void_p * 3)(*range(start := ctypes.addressof(answer), start + 24, 8))
    for address in addresses:
        answer[2] = 0
        if not ask(3, _RANGE_ATTRIBUTES, places, address) and answer[2]:
            allocation = Allocation(*answer)
            if 0 <= address - allocation.address < allocation.nbytes:
                found[address] = allocation
    return found


def register_host(index: int, host_address: int, nbytes: int) -> int:
    """Let kernels reach host memory, at the address that is returned."""
    with outside_capture(index):
        call(cu.cuMemHostRegister, host_address, nbytes, cu.CU_MEMHOSTREGISTER_DEVICEMAP)
        address = int(call(cu.cuMemHostGetDevicePointer, host_address, 0))
    OURS.add(address)
    return address


def unregister_host(index: int, host_address: int, address: int) -> None:
    with outside_capture(index):
        call(cu.cuMemHostUnregister, host_address)
    OURS.discard(address)


class MappedFlags(HostFlags):
    def __init__(self, index: int) -> None:
        super().__init__()
        self._index = index
        self.address = register_host(index, ctypes.addressof(self.error), mmap.PAGESIZE)

    def close(self) -> None:
        unregister_host(self._index, ctypes.addressof(self.error), self.address)
