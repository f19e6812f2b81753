"""What a session on a GPU needs besides its `Device`."""

import contextlib
from collections.abc import Iterator

import torch

from graphlife.core.graph import GraphRecord
from graphlife.core.hooks import Hook
from graphlife.core.scope import Scope


class ExternalGraphsHook(Hook[Scope]):
    """Records the graphs that other code captures with ``torch.cuda.CUDAGraph``."""

    def while_open(self, scope: Scope) -> contextlib.AbstractContextManager[object]:
        if not scope.is_cuda:
            return contextlib.nullcontext()
        from graphlife.devices.cuda import external  # the CPU needs none of NVIDIA's packages

        return external.intercepting()


class NvtxHook(Hook[Scope]):
    """Shows each capture as a range in Nsight Systems."""

    @contextlib.contextmanager
    def around_capture(self, scope: Scope, record: GraphRecord) -> Iterator[None]:
        if not scope.is_cuda:
            yield
            return
        # Not push and pop: other code may begin a capture in one range, and end it in another.
        name = f"graphlife capture {record.label!a} of {scope.name!a}"
        handle = torch.cuda.nvtx.range_start(name)
        try:
            yield
        finally:
            torch.cuda.nvtx.range_end(handle)
