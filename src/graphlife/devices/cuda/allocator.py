"""What torch's caching allocator holds."""

import bisect
from typing import Any, NamedTuple

import torch

Pool = tuple[int, int]

DEFAULT_POOL = (0, 0)


class Block(NamedTuple):
    address: int
    size: int
    requested: int
    is_active: bool
    pool: Pool
    stream: int
    device: int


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


def empty_caches() -> None:
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()


def _segments(pool: Pool | None) -> list[dict[str, Any]]:
    return torch.cuda.memory_snapshot(pool, include_traces=False) if is_readable() else []
