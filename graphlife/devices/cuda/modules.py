"""Loads compiled kernels onto a GPU, and launches them."""

import ctypes
import functools
import re
from collections.abc import Sequence
from typing import Any

import torch

from graphlife.devices.cuda import native
from graphlife.devices.cuda.driver import call, context, cu, outside_capture
from graphlife.devices.cuda.nodes import last_kernel

_KERNEL_SECTION = re.compile(rb"\.text\.(graphlife_\w+)")
_FROM_LAUNCH = bytes((2, 0, 1)).ljust(8, b"\0")  # CUgraphEdgeData: launch order, programmatic
_SET_DEPENDENCIES = 1

_own_functions: set[int] = set()


class Module:
    def __init__(self, index: int, cubin: bytes) -> None:
        self._index = index
        is_hopper = torch.cuda.get_device_capability(index) >= (9, 0)
        self._can_start_early = is_hopper and call(cu.cuDriverGetVersion) >= 12030  # in graphs too
        self._functions: dict[str, Any] = {}
        with outside_capture(index):
            module = call(cu.cuModuleLoadData, cubin)
            # Load all kernels now. A later load may wait for a kernel that waits for a peer.
            for name in set(_KERNEL_SECTION.findall(cubin)):
                self._functions[name.decode()] = call(cu.cuModuleGetFunction, module, name)
        _own_functions.update(map(int, self._functions.values()))

    def launch(
        self,
        name: str,
        blocks: int,
        threads: int,
        stream: int,
        arguments: Sequence[Any],
        *,
        early: bool,
    ) -> None:
        """Launch a kernel with ``arguments``, which are ctypes objects.

        An ``early`` kernel may start before the one ahead of it has ended, so it must begin with
        ``griddepcontrol.wait``.
        """
        addresses = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        with context(self._index):
            early = early and self._can_start_early and not _follow_launch(stream)
            config = _config(blocks, threads, stream, early)
            call(cu.cuLaunchKernelEx, config, self._functions[name], ctypes.addressof(addresses), 0)


load_module = functools.cache(Module)


def _follow_launch(stream: int) -> bool:
    """Let the next captured kernel start once the last has begun. Return whether that applies.

    Most kernels never signal that the next may start, but a graph's edge can do so for them. Ours
    do signal, and the next must wait for that: see ``Call::let_next_kernel_start``.
    """
    if not stream or not (last := last_kernel(stream)) or last[1] in _own_functions:
        return False
    nodes = ctypes.byref(ctypes.c_void_p(last[0]))
    name = "cuStreamUpdateCaptureDependencies_v2"
    native.call(name, stream, nodes, _FROM_LAUNCH, 1, _SET_DEPENDENCIES)
    return True


@functools.lru_cache(maxsize=1024)
def _config(blocks: int, threads: int, stream: int, early: bool) -> Any:
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.hStream = stream
    if early:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config
