"""What torch's caching allocator holds, and how to take back a block that it has freed."""

import bisect
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import torch

from graphlife import _torch_compat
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
        self._fill(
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

    @classmethod
    def of(cls, blocks: Iterable[Block]) -> Self:
        some = cls.__new__(cls)
        some._fill(blocks)
        return some

    def at(self, address: int) -> Block | None:
        if position := bisect.bisect(self._starts, address):
            block = self.all[position - 1]
            if address < block.address + block.size:
                return block
        return None

    def _fill(self, blocks: Iterable[Block]) -> None:
        self.all = sorted(blocks)
        self._starts = [block.address for block in self.all]


class Segments:
    """The addresses that one pool has reserved, at one moment."""

    def __init__(self, pool: Pool) -> None:
        spans = ((s["address"], s["address"] + s["total_size"]) for s in _segments(pool))
        self._edges = sorted(edge for span in spans for edge in span)

    def __contains__(self, address: int) -> bool:
        return bisect.bisect(self._edges, address) % 2 == 1

    def without(self, addresses: list[int]) -> list[int]:
        """Return the addresses that lie outside."""
        return [address for address in addresses if not bisect.bisect(self._edges, address) % 2]


class Usage(NamedTuple):
    """The allocator's totals for one GPU.

    Attributes:
        pooled: The reserved bytes of private pools, or all of them if torch does not tell.
        blocks: How many are in use.
        requested: The bytes that were asked of them.
        turnover: The bytes ever reserved and ever given back. It changes when any segment does.
    """

    reserved: int
    pooled: int
    blocks: int
    requested: int
    turnover: tuple[int, int]


@functools.cache
def is_readable() -> bool:
    """Return whether the allocator lists its blocks, which ``cudaMallocAsync`` does not."""
    return torch.cuda.get_allocator_backend() == "native"


def private_pools() -> set[Pool]:
    return {segment["segment_pool_id"] for segment in _segments(None)} - {DEFAULT_POOL}


def usage(index: int) -> Usage:
    """Return the totals. Unless `is_readable`, this would invalidate a running capture."""
    stats = torch.cuda.memory_stats_as_nested_dict(index)
    reserved = stats["reserved_bytes"]["all"]
    in_use = stats["allocation"]["all"]["current"], stats["requested_bytes"]["all"]["current"]
    turnover = reserved["allocated"], reserved["freed"]
    pooled = reserved["current"]
    if (pools := stats.get("reserved_bytes_by_private_pools")) is not None:
        pooled = sum(pool["all"]["current"] for pool in pools.values())
    return Usage(reserved["current"], pooled, *in_use, turnover)


def reserved_bytes(index: int) -> int:
    return usage(index).reserved


def empty_caches() -> None:
    torch.cuda.empty_cache()
    _torch_compat.empty_host_cache()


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
    return _torch_compat.memory_snapshot(pool or DEFAULT_POOL) if is_readable() else []
