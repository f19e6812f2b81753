"""Builds and launches ``kernels/one_shot.cu``."""

import ctypes
import functools
from importlib import resources
from typing import Any, cast

import torch

from graphlife.comm.one_shot import DTYPES, PACK_BYTES, Layout, dtype_name
from graphlife.core.errors import GraphlifeError
from graphlife.devices.cuda.compiler import compile_cubin
from graphlife.devices.cuda.driver import call, context, cu, outside_capture
from graphlife.devices.cuda.memory import IpcRegion, MappedMailbox
from graphlife.resources.channel import HEADER_BYTES, MAX_RANKS, PROTOCOL_OFFSET, Channel, Failure

THREADS = 256
MAX_BLOCKS = 16


class _Params(ctypes.Structure):
    _fields_ = (
        ("input", ctypes.c_void_p),
        ("output", ctypes.c_void_p),
        ("regions", ctypes.c_void_p * MAX_RANKS),
        ("mailbox", ctypes.c_void_p),
        ("timeout_ns", ctypes.c_uint64),
        ("nbytes", ctypes.c_uint32),
        ("slot_bytes", ctypes.c_uint32),
    )


def build(architecture: str, world: int, rank: int) -> bytes:
    constants = {
        "WORLD": world,
        "RANK": rank,
        "THREADS": THREADS,
        "MAX_BLOCKS": MAX_BLOCKS,
        "MAX_RANKS": MAX_RANKS,
        "HEADER_BYTES": HEADER_BYTES,
        "PROTOCOL_OFFSET": PROTOCOL_OFFSET,
        **{failure.name: failure.value for failure in Failure},
    }
    source = resources.files(__package__).joinpath("kernels/one_shot.cu").read_text()
    options = [f"-D{name}={value}" for name, value in constants.items()]
    return compile_cubin("one_shot", source, architecture, options)


@functools.cache
def _load(index: int, world: int, rank: int) -> dict[torch.dtype, Any]:
    """All at once: loading a function later could wait for a kernel that waits for a peer."""
    major, minor = torch.cuda.get_device_capability(index)
    if major < 8:
        raise GraphlifeError(f"compute capability {major}.{minor} is below 8.0")
    cubin = build(f"sm_{major}{minor}", world, rank)
    with outside_capture(index):
        module = call(cu.cuModuleLoadData, cubin)
        names = {dtype: f"graphlife_one_shot_{dtype_name(dtype)}" for dtype in DTYPES}
        return {d: call(cu.cuModuleGetFunction, module, name.encode()) for d, name in names.items()}


class CudaKernel:
    def __init__(self, index: int, layout: Layout, rank: int, timeout: float) -> None:
        self._index = index
        self._functions = _load(index, layout.world, rank)
        self._slot_bytes = layout.slot_bytes
        self._timeout_ns = round(timeout * 1e9)

    def launch(self, channel: Channel, x: torch.Tensor, out: torch.Tensor) -> None:
        params = _Params(
            x.data_ptr(),
            out.data_ptr(),
            tuple(region.address for region in cast(list[IpcRegion], channel.regions)),
            cast(MappedMailbox, channel.mailbox).address,
            self._timeout_ns,
            x.nbytes,
            self._slot_bytes,
        )
        arguments = ctypes.c_void_p(ctypes.addressof(params))
        blocks = min(MAX_BLOCKS, -(-x.nbytes // (THREADS * PACK_BYTES)))
        shape = (blocks, 1, 1, THREADS, 1, 1)
        function, stream = self._functions[x.dtype], channel.owner.device.stream()
        with context(self._index):
            call(cu.cuLaunchKernel, function, *shape, 0, stream, ctypes.addressof(arguments), 0)
