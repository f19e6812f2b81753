"""The CPU device's kernels: one exchange in shared memory, with CUDA's results and failures.

The header holds, per sender, the epoch of the latest call whose data is complete, and a size for
each of its two slots.
"""

import ctypes
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from graphlife.comm import formulas
from graphlife.comm.backend import PROBE_TOKEN, Base, Call, Norm
from graphlife.comm.channel import HEADER_BYTES, MAX_RANKS, STATE_OFFSET, Failure
from graphlife.comm.schedules import Schedule
from graphlife.comm.symmetric_buffer import SymmetricBuffer
from graphlife.core.deadline import Deadline
from graphlife.devices.cpu.graph import enqueue
from graphlife.devices.cpu.memory import SharedBuffer

_EPOCH_WRAP = 1 << 32


class CpuKernels:
    """Implements `graphlife.comm.backend.Kernels`."""

    schedules: tuple[Schedule, ...] = (Schedule.PUSH,)

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout

    def all_reduce(self, call: Call, x: Tensor, total: Tensor, norm: Norm | None = None) -> None:
        eps = norm.eps if norm else 0.0

        def run(x: Tensor, total: Tensor, *operands: Tensor) -> None:
            parts = self._exchange(call, formulas.as_bytes(x), total, *operands[2:])
            total.copy_(functools.reduce(torch.add, parts.view(x.dtype).float()).view(x.shape))
            if operands:
                residual, weight, normed = operands
                normed.copy_(formulas.rms_norm(total.add_(residual), weight, eps))

        operands = (norm.residual, norm.weight, norm.normed) if norm else ()
        enqueue("graphlife_all_reduce", run, x, total, *operands)

    def all_gather_heads(self, call: Call, q: Tensor, gathered: Tensor) -> None:
        def run(q: Tensor, gathered: Tensor) -> None:
            formulas.join_heads(self._exchange(call, formulas.as_bytes(q), gathered), gathered)

        enqueue("graphlife_all_gather_heads", run, q, gathered)

    def lse_reduce(
        self, call: Call, out: Tensor, lse: Tensor, base: Base, merged: Tensor, merged_lse: Tensor
    ) -> None:
        def run(out: Tensor, lse: Tensor, *results: Tensor) -> None:
            shares = formulas.split_heads(out, lse, len(call.channel.buffer.group))
            formulas.merge_shards(self._exchange(call, shares, *results), base, *results)

        enqueue("graphlife_lse_reduce", run, out, lse, merged, merged_lse)

    def write_probe(self, buffer: SymmetricBuffer) -> None:
        for peer, region in enumerate(buffer.regions):
            region.store(4 * buffer.index, PROBE_TOKEN + buffer.index * MAX_RANKS + peer)

    def read_probe(self, buffer: SymmetricBuffer) -> list[int]:
        regions, me = buffer.regions, buffer.index

        def holds(sender: int, receiver: int) -> bool:
            found: int = regions[receiver].load(4 * sender)
            return found == PROBE_TOKEN + sender * MAX_RANKS + receiver

        return [peer for peer in range(len(regions)) if not (holds(peer, me) and holds(me, peer))]

    def _exchange(self, call: Call, shares: Tensor, *results: Tensor) -> Tensor:
        """Send each rank its row of ``shares``, or the only row. Return a row from each rank."""
        channel = call.channel
        regions: list[SharedBuffer] = channel.buffer.regions
        me, world = channel.buffer.index, len(regions)
        shares, own = shares.expand(world, -1), regions[me]
        nbytes, epoch = shares.shape[1], (own.load(_counter(me)) + 1) % _EPOCH_WRAP

        def slot(sender: int, receiver: int) -> int:
            position = (sender - receiver - 1) % world
            start = regions[receiver].address + HEADER_BYTES + epoch % 2 * call.layout.recv_bytes
            return start + position * (call.layout.recv_bytes // (world - 1))

        for rank, region in enumerate(regions):
            if rank != me:
                ctypes.memmove(slot(me, rank), shares[rank].data_ptr(), nbytes)
            region.store(_size(me, epoch), call.nbytes)
            region.store(_counter(me), epoch)

        if error := self._await_peers(own.load, world, epoch, call.nbytes):
            channel.buffer.flags.error.value = error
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

    def _await_peers(self, load: Callable[[int], int], world: int, epoch: int, nbytes: int) -> int:
        """Wait for every peer's data. Return the channel's error word, which is zero if it came."""

        def has_sent(rank: int) -> bool:
            return (load(_counter(rank)) - epoch) % _EPOCH_WRAP < 2  # it may be one ahead

        def has_left(rank: int) -> bool:
            return load(4 * rank) == 0 and not has_sent(rank)

        ranks = range(world)
        Deadline(self._timeout).poll(lambda: all(map(has_sent, ranks)) or any(map(has_left, ranks)))
        errors = [Failure.PEER_LEFT << 8 | rank for rank in ranks if has_left(rank)]
        errors += [Failure.TIMEOUT << 8 | rank for rank in ranks if not has_sent(rank)]
        errors += [Failure.OTHER_SIZE << 8 | r for r in ranks if load(_size(r, epoch)) != nbytes]
        return errors[0] if errors else 0


def _counter(rank: int) -> int:
    return STATE_OFFSET + 12 * rank


def _size(rank: int, epoch: int) -> int:
    return _counter(rank) + 4 + 4 * (epoch % 2)
