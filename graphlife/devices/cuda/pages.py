"""Memory whose pages a memory saver can take away, while its addresses stay."""

import contextlib
import ctypes
import enum
from collections.abc import Iterator
from typing import NamedTuple

import torch

from graphlife import _torch_compat
from graphlife.devices.cuda.allocator import Block
from graphlife.devices.cuda.driver import call, cu


class MemoryKind(enum.Enum):
    FIXED = "an ordinary allocation, or none"
    SHAREABLE = "mapped page by page, for other processes too, as NCCL's and torch's own is"
    PAUSABLE = "mapped page by page, for no other reason than to be unmapped"


class Contents(NamedTuple):
    """A summary of a block's words, which tells whether it has changed."""

    total: int
    least: int
    greatest: int

    @property
    def is_blank(self) -> bool:
        return self.least == self.greatest == 0


def kind_of(address: int) -> MemoryKind:
    status, handle = cu.cuMemRetainAllocationHandle(address)
    if status != cu.CUresult.CUDA_SUCCESS:
        return MemoryKind.FIXED
    try:
        properties = call(cu.cuMemGetAllocationPropertiesFromHandle, handle)
    except RuntimeError:  # a multicast object, which has no pages of its own
        return MemoryKind.SHAREABLE
    finally:
        call(cu.cuMemRelease, handle)
    return MemoryKind.SHAREABLE if int(properties.requestedHandleTypes) else MemoryKind.PAUSABLE


def words_of(block: Block) -> torch.Tensor:
    """Return the block's memory, which the result does not keep alive."""
    device, count = torch.device("cuda", block.device), -(-block.requested // 8)
    storage = _torch_compat.storage_at(block.address, device, 8 * count)
    return torch.empty(0, dtype=torch.int64, device=device).set_(storage)


def contents_of(blocks: list[Block]) -> dict[Block, Contents]:
    """Summarise each block. The devices must be idle."""
    found: dict[Block, Contents] = {}
    for device in {block.device for block in blocks}:
        here = [block for block in blocks if block.device == device]
        rows = [torch.stack([words.sum(), *words.aminmax()]) for words in map(words_of, here)]
        found.update(zip(here, map(Contents._make, torch.stack(rows).tolist()), strict=True))
    return found


@contextlib.contextmanager
def unpausable() -> Iterator[None]:
    """Keep this thread's allocations out of the region of a preloaded torch_memory_saver.

    Its own ``disable()`` makes and frees a pool, which torch forbids during a capture.
    """
    process = ctypes.CDLL(None)
    if not hasattr(process, "tms_set_interesting_region"):
        yield
        return
    process.tms_get_interesting_region.restype = ctypes.c_bool
    was_inside = process.tms_get_interesting_region()
    process.tms_set_interesting_region(False)
    try:
        yield
    finally:
        process.tms_set_interesting_region(was_inside)
