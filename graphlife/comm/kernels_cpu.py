"""The CPU device's kernels: one exchange in shared memory, with CUDA's results and failures.

The header holds, per sender, the epoch of the latest call whose data is complete, and the tag of
the call in each of its two slots. It also describes this rank's own two latest calls.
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
from graphlife.core.storages import as_bytes
from graphlife.devices.cpu.graph import enqueue
from graphlife.devices.cpu.memory import SharedBuffer
from graphlife.devices.status_flags import DESCRIPTION_BYTES

_EPOCH_WRAP = 1 << 32
_GAVE_UP = 1  # in a rank's first word of the header, where 0 means that it has left


class CpuKernels:
    """Implements `graphlife.comm.backend.Kernels`."""

    schedules: tuple[Schedule, ...] = (Schedule.PUSH,)
    is_worth_tuning = False  # it serves tests, whose routes must not depend on a clock

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout

    def all_reduce(self, call: Call, x: Tensor, total: Tensor, norm: Norm | None = None) -> None:
        eps = norm.eps if norm else 0.0

        def run(x: Tensor, total: Tensor, *operands: Tensor) -> None:
            parts = self._exchange(call, as_bytes(x), total, *operands[2:])
            total.copy_(functools.reduce(torch.add, parts.view(x.dtype).float()).view(x.shape))
            if operands:
                residual, weight, normed = operands
                normed.copy_(formulas.rms_norm(total.add_(residual), weight, eps))

        operands = (norm.residual, norm.weight, norm.normed) if norm else ()
        _enqueue(call, "graphlife_all_reduce", run, x, total, *operands)

    def all_gather_heads(self, call: Call, q: Tensor, gathered: Tensor) -> None:
        def run(q: Tensor, gathered: Tensor) -> None:
            formulas.join_heads(self._exchange(call, as_bytes(q), gathered), gathered)

        _enqueue(call, "graphlife_all_gather_heads", run, q, gathered)

    def lse_reduce(
        self, call: Call, out: Tensor, lse: Tensor, base: Base, merged: Tensor, merged_lse: Tensor
    ) -> None:
        def run(out: Tensor, lse: Tensor, *results: Tensor) -> None:
            shares = formulas.split_heads(out, lse, len(call.channel.buffer.group))
            formulas.merge_shards(self._exchange(call, shares, *results), base, *results)

        _enqueue(call, "graphlife_lse_reduce", run, out, lse, merged, merged_lse)

    def compare(self, call: Call, *results: Tensor) -> None:
        def run(*results: Tensor) -> None:
            self._exchange(call, torch.empty(0, dtype=torch.uint8), *results)

        _enqueue(call, "graphlife_compare", run, *results)

    def spoil(self, call: Call, *results: Tensor) -> None:
        """A failed `compare` has raised."""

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

        flags, (tag, description) = channel.buffer.flags, call.identity
        if not flags.error.value:  # it may have broken while this thread waited for the lock
            own.memory[_description(epoch)] = description
            for rank, region in enumerate(regions):
                if rank != me:
                    ctypes.memmove(slot(me, rank), shares[rank].data_ptr(), nbytes)
                region.store(_tag(me, epoch), tag)
                region.store(_counter(me), epoch)
            if error := self._await_peers(own.load, world, epoch, tag):
                flags.own_call.raw = description
                flags.peer_call.raw = regions[error & 0xFF].memory[_description(epoch)]
                flags.error.value = error
                for region in regions:
                    region.store(4 * me, _GAVE_UP)
        if flags.error.value:
            formulas.spoil(*results)
            channel.check()
        parts = shares.clone(memory_format=torch.contiguous_format)
        for rank in range(world):
            if rank != me:
                ctypes.memmove(parts[rank].data_ptr(), slot(rank, me), nbytes)
        return parts

    def _await_peers(self, load: Callable[[int], int], world: int, epoch: int, tag: int) -> int:
        """Wait for every peer's data. Return the channel's error word, which is zero if it came."""

        def has_sent(rank: int) -> bool:
            return (load(_counter(rank)) - epoch) % _EPOCH_WRAP < 2  # it may be one ahead

        def has_left(rank: int) -> bool:
            return load(4 * rank) in (0, _GAVE_UP) and not has_sent(rank)

        def gave_up(rank: int) -> bool:
            """Its part is here, but its own result is NaN, of which this rank must know."""
            return load(4 * rank) == _GAVE_UP and load(_counter(rank)) == epoch

        def differs(rank: int) -> bool:
            return has_sent(rank) and load(_tag(rank, epoch)) != tag

        def is_decided() -> bool:
            return all(map(has_sent, ranks)) or any(has_left(r) or differs(r) for r in ranks)

        ranks = range(world)
        Deadline(self._timeout).poll(is_decided)
        # In this order, so that a peer that arrives only now is either missed or compared.
        late = [Failure.TIMEOUT << 8 | rank for rank in ranks if not has_sent(rank)]
        errors = [Failure.MISMATCH << 8 | rank for rank in ranks if differs(rank)]
        errors += [Failure.PEER_LEFT << 8 | rank for rank in ranks if has_left(rank)] + late
        errors += [Failure.PEER_LEFT << 8 | rank for rank in ranks if gave_up(rank)]
        return errors[0] if errors else 0


def _enqueue(call: Call, name: str, job: Callable[..., None], *tensors: Tensor) -> None:
    """Threads take turns on a channel. If ranks' turns differ, so do their calls' identities."""

    def run(*tensors: Tensor) -> None:
        with call.channel.lock:
            job(*tensors)

    enqueue(name, run, *tensors)


def _counter(rank: int) -> int:
    return STATE_OFFSET + 12 * rank


def _tag(rank: int, epoch: int) -> int:
    return _counter(rank) + 4 + 4 * (epoch % 2)


def _description(epoch: int) -> slice:
    start = _counter(MAX_RANKS) + epoch % 2 * DESCRIPTION_BYTES
    return slice(start, start + DESCRIPTION_BYTES)
