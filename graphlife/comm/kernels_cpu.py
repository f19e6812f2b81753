"""The kernels on the CPU: the same results and failures, from one exchange in shared memory.

The header holds, per sender, the number of the latest call whose data is complete, and a size for
each of its two slots.
"""

import ctypes
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from graphlife.comm import formulas
from graphlife.comm.backend import TOKEN, Base, Lane, Norm
from graphlife.comm.channel import HEADER_BYTES, MAX_RANKS, PROTOCOL_OFFSET, Failure
from graphlife.comm.schedules import Schedule
from graphlife.comm.symmetric_buffer import SymmetricBuffer
from graphlife.core.deadline import Deadline
from graphlife.devices.cpu.graph import enqueue
from graphlife.devices.cpu.memory import SharedBuffer

_WORDS = 1 << 32


class CpuKernels:
    """A `graphlife.comm.backend.Kernels`."""

    schedules: tuple[Schedule, ...] = (Schedule.PUSH,)

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout

    def all_reduce(self, lane: Lane, x: Tensor, total: Tensor, norm: Norm | None = None) -> None:
        eps = norm.eps if norm else 0.0

        def run(x: Tensor, total: Tensor, *operands: Tensor) -> None:
            parts = self._exchange(lane, formulas.as_bytes(x), total, *operands[2:])
            total.copy_(functools.reduce(torch.add, parts.view(x.dtype).float()).view(x.shape))
            if operands:
                residual, weight, normed = operands
                normed.copy_(formulas.rms_norm(total.add_(residual), weight, eps))

        operands = (norm.residual, norm.weight, norm.normed) if norm else ()
        enqueue("graphlife_all_reduce", run, x, total, *operands)

    def all_gather_heads(self, lane: Lane, q: Tensor, gathered: Tensor) -> None:
        def run(q: Tensor, gathered: Tensor) -> None:
            formulas.join_heads(self._exchange(lane, formulas.as_bytes(q), gathered), gathered)

        enqueue("graphlife_all_gather_heads", run, q, gathered)

    def lse_reduce(
        self, lane: Lane, out: Tensor, lse: Tensor, base: Base, merged: Tensor, merged_lse: Tensor
    ) -> None:
        def run(out: Tensor, lse: Tensor, *results: Tensor) -> None:
            shares = formulas.split_heads(out, lse, len(lane.channel.mesh.group))
            formulas.merge_shards(self._exchange(lane, shares, *results), base, *results)

        enqueue("graphlife_lse_reduce", run, out, lse, merged, merged_lse)

    def write_probe(self, mesh: SymmetricBuffer) -> None:
        for peer, region in enumerate(mesh.regions):
            region.store(4 * mesh.index, TOKEN + mesh.index * MAX_RANKS + peer)

    def read_probe(self, mesh: SymmetricBuffer) -> list[int]:
        regions, me = mesh.regions, mesh.index

        def holds(sender: int, receiver: int) -> bool:
            return bool(regions[receiver].load(4 * sender) == TOKEN + sender * MAX_RANKS + receiver)

        return [peer for peer in range(len(regions)) if not (holds(peer, me) and holds(me, peer))]

    def _exchange(self, lane: Lane, shares: Tensor, *results: Tensor) -> Tensor:
        """Send each rank its row of ``shares``, or all the one row. Returns a row from each."""
        channel = lane.channel
        regions: list[SharedBuffer] = channel.mesh.regions
        me, world = channel.mesh.index, len(regions)
        shares, own = shares.expand(world, -1), regions[me]
        nbytes, call = shares.shape[1], (own.load(_counter(me)) + 1) % _WORDS

        def slot(sender: int, receiver: int) -> int:
            position = (sender - receiver - 1) % world
            inbox = regions[receiver].address + HEADER_BYTES + call % 2 * lane.layout.inbox_bytes
            return inbox + position * (lane.layout.inbox_bytes // (world - 1))

        for rank, region in enumerate(regions):
            if rank != me:
                ctypes.memmove(slot(me, rank), shares[rank].data_ptr(), nbytes)
            region.store(_size(me, call), lane.nbytes)
            region.store(_counter(me), call)

        if error := self._await_peers(own.load, world, call, lane.nbytes):
            channel.flags.error.value = error
            for region in regions:
                region.store(4 * me, 0)
            for result in results:
                result.fill_(torch.nan)
            channel.check()
        parts = shares.clone(memory_format=torch.contiguous_format)
        for rank in range(world):
            if rank != me:
                ctypes.memmove(parts[rank].data_ptr(), slot(rank, me), nbytes)
        return parts

    def _await_peers(self, load: Callable[[int], int], world: int, call: int, nbytes: int) -> int:
        """The channel's error word, which is zero if every peer's data has come."""

        def has_sent(rank: int) -> bool:
            return (load(_counter(rank)) - call) % _WORDS < 2  # it may be one call ahead

        def has_left(rank: int) -> bool:
            return load(4 * rank) == 0 and not has_sent(rank)

        ranks = range(world)
        Deadline(self._timeout).poll(lambda: all(map(has_sent, ranks)) or any(map(has_left, ranks)))
        errors = [Failure.PEER_LEFT << 8 | rank for rank in ranks if has_left(rank)]
        errors += [Failure.TIMEOUT << 8 | rank for rank in ranks if not has_sent(rank)]
        errors += [Failure.OTHER_SIZE << 8 | r for r in ranks if load(_size(r, call)) != nbytes]
        return errors[0] if errors else 0


def _counter(rank: int) -> int:
    return PROTOCOL_OFFSET + 12 * rank


def _size(rank: int, call: int) -> int:
    return _counter(rank) + 4 + 4 * (call % 2)
