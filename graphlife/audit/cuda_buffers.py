"""GPU memory with no tensor behind it. The audit cannot retain it, but notices when it goes."""

from typing import NamedTuple, Self

from graphlife.audit.buffers import CheckCache
from graphlife.core.findings import FindingKind
from graphlife.devices.cuda import pages
from graphlife.devices.cuda.allocator import DEFAULT_POOL, Block, Blocks
from graphlife.devices.cuda.memory import Allocation, allocations


class TorchBlock(NamedTuple):
    """A block that only torch's C++ code holds, such as cuBLAS's scratch, or one that was free.

    Attributes:
        is_placeholder: It was free as a kernel got it, so an eager launch gets the same address.
    """

    block: Block
    is_placeholder: bool = False

    @property
    def address(self) -> int:
        return self.block.address

    @property
    def nbytes(self) -> int:
        return self.block.requested if self.block.is_active else 0

    def fault(self, now: CheckCache) -> FindingKind | None:
        then, found = self.block, now.once(Blocks).at(self.address)
        if then.is_active:
            is_there = found == then
        else:  # a private pool is kept for just such use, as NCCL's symmetric buffers are
            is_there = found is not None and found.pool == then.pool != DEFAULT_POOL
        return None if is_there else "freed"

    def is_stale(self, now: CheckCache) -> bool:
        return not self.is_placeholder and self.fault(now) is not None

    def describe(self, now: CheckCache) -> str:
        size = f"{self.nbytes} bytes" if self.nbytes else "memory"
        return f"{size} of torch's at {self.address:#x}"


class DriverMemory(NamedTuple):
    """Memory that was allocated without torch. The driver never reuses an allocation's number.

    Memory that is mapped page by page gets a new number when it resumes or grows, and is as good.
    """

    allocation: Allocation
    is_paged: bool

    @classmethod
    def of(cls, allocation: Allocation) -> Self:
        return cls(allocation, pages.kind_of(allocation.address) is not pages.MemoryKind.FIXED)

    @property
    def address(self) -> int:
        return self.allocation.address

    @property
    def nbytes(self) -> int:
        return self.allocation.nbytes

    def fault(self, now: CheckCache) -> FindingKind | None:
        found = allocations([self.address]).get(self.address)
        return None if found and (self.is_paged or found == self.allocation) else "freed"

    def is_stale(self, now: CheckCache) -> bool:
        return self.fault(now) is not None

    def describe(self, now: CheckCache) -> str:
        return f"{self.nbytes} bytes from the driver at {self.address:#x}"
