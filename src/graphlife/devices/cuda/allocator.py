"""What torch's caching allocator holds, and two ways to keep memory that has no tensor."""

import bisect
import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from graphlife.devices.cuda.streams import as_stream

Pool = tuple[int, int]

DEFAULT_POOL = (0, 0)

_ATTEMPTS = 1000


class Block(NamedTuple):
    address: int
    size: int
    requested: int
    is_active: bool
    pool: Pool
    stream: int
    device: int
    is_expandable: bool


class Blocks:
    """The blocks of one pool or of all, on every GPU, at one moment."""

    def __init__(self, pool: Pool | None = None) -> None:
        self.all = sorted(
            Block(
                block["address"],
                block["size"],
                block["requested_size"],
                block["state"] == "active_allocated",
                segment["segment_pool_id"],
                segment["stream"],
                segment["device"],
                segment["is_expandable"],
            )
            for segment in _segments(pool)
            for block in segment["blocks"]
        )
        self._starts = [block.address for block in self.all]

    def at(self, address: int) -> Block | None:
        if position := bisect.bisect(self._starts, address):
            block = self.all[position - 1]
            if address < block.address + block.size:
                return block
        return None


def is_readable() -> bool:
    """Other backends, such as ``cudaMallocAsync``, keep no list of blocks."""
    return torch.cuda.get_allocator_backend() == "native"


def private_pools() -> set[Pool]:
    return {segment["segment_pool_id"] for segment in _segments(None)} - {DEFAULT_POOL}


def reserved_bytes(index: int) -> int:
    stats = torch.cuda.memory_stats_as_nested_dict(index)
    return int(stats["reserved_bytes"]["all"]["current"]) if stats else 0


def in_use(index: int) -> tuple[int, int]:
    """How many blocks are allocated, and their bytes."""
    if not is_readable():  # its statistics ask CUDA, which would invalidate a running capture
        return 0, 0
    stats = torch.cuda.memory_stats_as_nested_dict(index)
    return stats["allocation"]["all"]["current"], stats["allocated_bytes"]["all"]["current"]


def empty_caches() -> None:
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()


def keep_pool(index: int, pool: Pool) -> Callable[[], None] | None:
    """Count as a user of ``pool`` until the result is called. ``None`` if its last has gone."""
    try:
        torch._C._cuda_beginAllocateCurrentThreadToPool(index, pool)
    except RuntimeError:
        return None
    torch._C._cuda_endAllocateToPool(index, pool)
    return functools.partial(torch._C._cuda_releasePool, index, pool)


def take_back(block: Block) -> list[torch.UntypedStorage]:
    """Allocate until a block that was just freed is ours. Empty if that does not happen.

    No address can be asked for, but the allocator uses up its free blocks before it grows.
    """
    start, end = block.address, block.address + block.requested
    device, reserved = torch.device("cuda", block.device), reserved_bytes(block.device)
    missing = block.requested
    hits: list[torch.UntypedStorage] = []
    misses: list[torch.UntypedStorage] = []
    with torch.cuda.stream(as_stream(block.device, block.stream)):
        while missing > 0 and len(misses) < _ATTEMPTS and reserved_bytes(block.device) == reserved:
            storage = torch.UntypedStorage(missing, device=device)
            overlap = min(end, storage.data_ptr() + missing) - max(start, storage.data_ptr())
            (hits if overlap > 0 else misses).append(storage)
            missing -= max(0, overlap)
    return [] if missing > 0 else hits


def _segments(pool: Pool | None) -> list[dict[str, Any]]:
    if not is_readable():
        return []
    pool = pool or DEFAULT_POOL  # which here means all
    # torch drops a reference to each of these that it does not own (pytorch/pytorch#196366), and
    # so corrupts the heap from the 257th pool on. Where that is mended, this leaks an int a pool.
    for argument in (*pool, False):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(argument))
    segments: list[dict[str, Any]] = torch.cuda.memory_snapshot(pool, include_traces=False)
    return segments
