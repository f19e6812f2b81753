"""What the tests of both engines read from a rank."""

import torch

from graphlife.comm import kernels_cpu
from graphlife.comm.channel import STATE_OFFSET


def epochs(state):
    """By channel, the count that its kernels keep of their calls."""
    device, ours = state.dispatch._device, state.dispatch.communicators
    channels = (c for each in ours for c in each._channels._open.values())
    return {f"{c.name} of {c.scope.name}": _epoch(device, c.buffer) for c in channels}


def _epoch(device, buffer):
    own = buffer.regions[buffer.index]
    if device.type == "cpu":
        return own.load(kernels_cpu._counter(buffer.index))
    from graphlife.devices.cuda.driver import call, cu

    torch.cuda.synchronize()
    call(cu.cuMemcpyDtoH, word := bytearray(4), own.local + STATE_OFFSET, len(word))
    return int.from_bytes(word, "little")
