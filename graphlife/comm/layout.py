"""How a call is split among blocks, and the room that it takes in a channel."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import attrs

from graphlife.comm.channel import HEADER_BYTES
from graphlife.comm.schedules import Operation, Schedule

PACK_BYTES = 16
MAX_BLOCKS = 16
MAX_THREADS = 1024

_NOTE_BYTES = 4
_WARP = 32
_LEAST = 4 * _WARP  # a multiprocessor runs that many threads at once
_LARGEST_FUSED_NORM = (512 << 10) // PACK_BYTES


def _parts(count: int, size: int) -> int:
    return -(-count // size)


def _whole(count: int, size: int) -> int:
    return _parts(count, size) * size


class Grid(NamedTuple):
    """Each block takes ``span`` packs, and has slots of ``cells`` packs."""

    blocks: int
    threads: int
    span: int
    cells: int


def grid(schedule: Schedule, world: int, packs: int, row_packs: int = 0) -> Grid:
    """Even a small call is spread out, since one multiprocessor stores only so fast.

    With ``row_packs``, every block has whole rows.
    """
    chunks = 1 if schedule.shots == 1 else world
    share = _parts(packs, MAX_BLOCKS)
    span = _whole(share, row_packs) if row_packs else _whole(max(share, _LEAST), chunks * _WARP)
    cells = _whole(_parts(span, chunks), _WARP)
    is_small = schedule.pushes and span <= MAX_THREADS
    threads = min(MAX_THREADS, _whole(span if row_packs or is_small else cells, _WARP))
    return Grid(_parts(packs, span), threads, span, cells)


def norm_grid(packs: int, row_packs: int) -> Grid | None:
    """For a norm that pays for a launch of its own, since that can use the whole GPU."""
    if packs <= _LARGEST_FUSED_NORM:
        return None
    return Grid(packs // row_packs, min(_LEAST * 2, _whole(row_packs, _WARP)), row_packs, 0)


def box_bytes(operation: Operation, schedule: Schedule, world: int, cells: int) -> int:
    """What ``cells`` cells of all blocks take in one inbox or outbox. See ``exchange.cuh``."""
    own_to_each, same_to_all = world - 1, world - 1 if schedule.pushes else 1
    if operation is Operation.ALL_REDUCE:
        return cells * PACK_BYTES * (same_to_all + own_to_each * (schedule.shots - 1))
    slots = own_to_each if operation is Operation.LSE_REDUCE else same_to_all
    return cells * (PACK_BYTES + _NOTE_BYTES) * slots


@attrs.frozen
class Layout:
    """After its header, a region has two inboxes and two outboxes."""

    inbox_bytes: int
    outbox_bytes: int

    @classmethod
    def fitting(cls, world: int, calls: Iterable[tuple[Operation, Schedule, int]]) -> Self:
        """With room for these calls, and for all smaller ones whatever their rows."""
        most = {True: 0, False: 0}
        for operation, schedule, nbytes in calls:
            packs = _parts(nbytes, PACK_BYTES)
            packs += _parts(packs, MAX_BLOCKS)  # the last block may be all but empty
            share = _parts(packs, operation.shares(schedule, world))
            cells = _whole(share, _WARP) + MAX_BLOCKS * _WARP
            needed = box_bytes(operation, schedule, world, cells)
            most[schedule.pushes] = max(most[schedule.pushes], needed)
        return cls(most[True], most[False])

    @property
    def nbytes(self) -> int:
        return HEADER_BYTES + 2 * (self.inbox_bytes + self.outbox_bytes)
