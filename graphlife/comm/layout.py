"""Splits a call among blocks, and sizes its channel. ``kernels/exchange.cuh`` has the terms."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import attrs

from graphlife.comm.channel import HEADER_BYTES
from graphlife.comm.schedules import Operation, Schedule

PACK_BYTES = 16
MAX_BLOCKS = 16
MAX_THREADS = 1024

_AUX_BYTES = 4
_WARP = 32
_SM_THREADS = 4 * _WARP  # an SM runs that many threads at once


def _ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def _round_up(count: int, size: int) -> int:
    return _ceil_div(count, size) * size


class Grid(NamedTuple):
    """Each block takes ``span`` packs, and has slots of ``cells`` packs.

    A small call is a push with at most one pack for each thread.
    """

    blocks: int
    threads: int
    span: int
    cells: int
    is_small: bool = False


def grid(schedule: Schedule, world: int, packs: int, row_packs: int = 0) -> Grid:
    """Spread a call over blocks, even a small one, since one SM stores only so fast.

    With ``row_packs``, every block has whole rows.
    """
    chunks = 1 if schedule.shots == 1 else world
    least, multiple = (0, row_packs) if row_packs else (_SM_THREADS, chunks * _WARP)
    span = _round_up(max(_ceil_div(packs, MAX_BLOCKS), least), multiple)
    cells = _round_up(_ceil_div(span, chunks), _WARP)
    # In a full block, a two-shot is faster with a cell of every chunk for each thread.
    most = MAX_THREADS if row_packs else MAX_THREADS // schedule.shots
    is_small = schedule.pushes and span <= most
    threads = min(MAX_THREADS, _round_up(span if is_small else cells, _WARP))
    return Grid(_ceil_div(packs, span), threads, span, cells, is_small)


def fused_grid(schedule: Schedule, world: int, packs: int, row_packs: int) -> Grid | None:
    """Return the grid for a sum and its norm in one launch, if that kernel can take them."""
    found = grid(schedule, world, packs, row_packs)
    has_whole_warps = row_packs % _WARP == 0 or found.span == row_packs
    return found if found.is_small and has_whole_warps else None


def norm_grid(packs: int, row_packs: int) -> Grid:
    """Return a block for each row."""
    return Grid(packs // row_packs, min(MAX_THREADS, _round_up(row_packs, _WARP)), row_packs, 0)


def buffer_bytes(operation: Operation, schedule: Schedule, world: int, cells: int) -> int:
    """Return what ``cells`` cells of all blocks take in one receive or send buffer."""
    all_to_all, all_gather = world - 1, world - 1 if schedule.pushes else 1
    if operation is Operation.ALL_REDUCE:
        return cells * PACK_BYTES * (all_gather + all_to_all * (schedule.shots - 1))
    slots = all_to_all if operation is Operation.LSE_REDUCE else all_gather
    return cells * (PACK_BYTES + _AUX_BYTES) * slots


@attrs.frozen
class Layout:
    """After its header, a region has two receive buffers (push) and two send buffers (pull)."""

    recv_bytes: int
    send_bytes: int

    @classmethod
    def fitting(cls, world: int, calls: Iterable[tuple[Operation, Schedule, int]]) -> Self:
        """Return a layout with room for these calls, and all smaller ones whatever their rows."""
        most = {True: 0, False: 0}
        for operation, schedule, nbytes in calls:
            packs = _ceil_div(nbytes, PACK_BYTES)
            packs += _ceil_div(packs, MAX_BLOCKS)  # the last block may be all but empty
            share = _ceil_div(packs, operation.shares(schedule, world))
            cells = _round_up(share, _WARP) + MAX_BLOCKS * _WARP
            needed = buffer_bytes(operation, schedule, world, cells)
            most[schedule.pushes] = max(most[schedule.pushes], needed)
        return cls(most[True], most[False])

    @property
    def nbytes(self) -> int:
        return HEADER_BYTES + 2 * (self.recv_bytes + self.send_bytes)
