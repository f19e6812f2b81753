"""What the driver knows of an address, and host memory that kernels can reach."""

import ctypes
import functools
import mmap
from typing import NamedTuple

import numpy as np

from graphlife.devices.cuda import native
from graphlife.devices.cuda.driver import call, cu, outside_capture
from graphlife.devices.mailbox import HostMailbox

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


def pin(index: int, host_address: int, nbytes: int) -> int:
    """Let kernels reach host memory, at the address that is returned."""
    with outside_capture(index):
        call(cu.cuMemHostRegister, host_address, nbytes, cu.CU_MEMHOSTREGISTER_DEVICEMAP)
        address = int(call(cu.cuMemHostGetDevicePointer, host_address, 0))
    OURS.add(address)
    return address


def unpin(index: int, host_address: int, address: int) -> None:
    with outside_capture(index):
        call(cu.cuMemHostUnregister, host_address)
    OURS.discard(address)


class MappedMailbox(HostMailbox):
    def __init__(self, index: int) -> None:
        super().__init__()
        self._index = index
        self.address = pin(index, ctypes.addressof(self.error), mmap.PAGESIZE)

    def close(self) -> None:
        unpin(self._index, ctypes.addressof(self.error), self.address)
