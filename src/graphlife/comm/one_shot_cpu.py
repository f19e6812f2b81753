"""The one-shot all-reduce on the CPU: the CUDA kernel's sums and failures, in shared memory.

The header holds, per sender, the number of the latest call whose data is complete, and a size for
each of its two slots.
"""

import ctypes
import functools
from typing import cast

import torch

from graphlife.comm.one_shot import Layout
from graphlife.core.deadline import Deadline
from graphlife.devices.cpu.memory import SharedRegion
from graphlife.devices.cpu.recording import enqueue
from graphlife.resources.channel import HEADER_BYTES, PROTOCOL_OFFSET, Channel, Failure

_WORDS = 1 << 32


class CpuKernel:
    def __init__(self, layout: Layout, timeout: float) -> None:
        self._layout = layout
        self._timeout = timeout

    def launch(self, channel: Channel, x: torch.Tensor, out: torch.Tensor) -> None:
        enqueue("graphlife_one_shot", functools.partial(self._run, channel), x, out)

    def _run(self, channel: Channel, x: torch.Tensor, out: torch.Tensor) -> None:
        regions, me = cast(list[SharedRegion], channel.regions), channel.index
        own = regions[me]
        call = (own.load(_counter(me)) + 1) % _WORDS
        data = ctypes.string_at(x.data_ptr(), x.nbytes)
        for rank, region in enumerate(regions):
            if rank != me:
                region.memory[self._slot(call, me, rank, len(data))] = data
            region.store(_size(me, call), len(data))
            region.store(_counter(me), call)

        if error := self._await_peers(own, call, len(data)):
            channel.mailbox.error.value = error
            for region in regions:
                region.store(4 * me, 0)
            out.fill_(torch.nan)
            channel.check()
        parts = (
            data if rank == me else own.memory[self._slot(call, rank, me, len(data))]
            for rank in range(len(regions))
        )
        tensors = (torch.frombuffer(bytearray(part), dtype=x.dtype).float() for part in parts)
        out.copy_(functools.reduce(torch.add, tensors).view(out.shape))

    def _await_peers(self, own: SharedRegion, call: int, nbytes: int) -> int:
        """The channel's error word, which is zero if every peer's data has come."""

        def has_sent(rank: int) -> bool:
            return (own.load(_counter(rank)) - call) % _WORDS < 2  # it may be one call ahead

        def has_left(rank: int) -> bool:
            return own.load(4 * rank) == 0 and not has_sent(rank)

        ranks = range(self._layout.world)
        Deadline(self._timeout).poll(lambda: all(map(has_sent, ranks)) or any(map(has_left, ranks)))
        errors = [Failure.PEER_LEFT << 8 | rank for rank in ranks if has_left(rank)]
        errors += [Failure.TIMEOUT << 8 | rank for rank in ranks if not has_sent(rank)]
        errors += [Failure.OTHER_SIZE << 8 | r for r in ranks if own.load(_size(r, call)) != nbytes]
        return errors[0] if errors else 0

    def _slot(self, call: int, sender: int, receiver: int, nbytes: int) -> slice:
        peers = self._layout.world - 1
        position = call % 2 * peers + (sender - receiver - 1) % self._layout.world
        start = HEADER_BYTES + position * self._layout.slot_bytes
        return slice(start, start + nbytes)


def _counter(rank: int) -> int:
    return PROTOCOL_OFFSET + 12 * rank


def _size(rank: int, call: int) -> int:
    return _counter(rank) + 4 + 4 * (call % 2)
