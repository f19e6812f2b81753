"""Loads compiled kernels onto a GPU, and launches them."""

import ctypes
import functools
import re
from collections.abc import Sequence
from typing import Any

import torch

from graphlife.devices.cuda.driver import call, context, cu, outside_capture
from graphlife.devices.cuda.nodes import last_kernel

_TORCH_NAMESPACE = "_ZN2at"
_KERNEL_SECTION = re.compile(rb"\.text\.(graphlife_\w+)")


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
            early = early and self._can_start_early and _may_start_early(stream)
            config = _config(blocks, threads, stream, early)
            call(cu.cuLaunchKernelEx, config, self._functions[name], ctypes.addressof(addresses), 0)


load_module = functools.cache(Module)


def _may_start_early(stream: int) -> bool:
    """torch's own kernels never let the next one start early, and asking for it costs 0.2 us."""
    return not (stream and (last_kernel(stream) or "").startswith(_TORCH_NAMESPACE))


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
