"""One GPU as a `graphlife.core.device.Device`."""

import contextlib
import ctypes
import gc
from collections.abc import Callable, Hashable, Mapping

import torch

from graphlife import _torch_compat
from graphlife.core.deadline import Deadline, in_background
from graphlife.core.device import Transport
from graphlife.core.errors import DeadlineExceeded, GraphlifeError
from graphlife.devices.cuda import external, marks, pages, repair
from graphlife.devices.cuda.allocator import empty_caches, reserved_bytes
from graphlife.devices.cuda.driver import call, context, cu, outside_capture
from graphlife.devices.cuda.graph import OwnCudaGraph
from graphlife.devices.cuda.memory import MappedFlags
from graphlife.devices.cuda.streams import CaptureStreams, as_stream, current_stream, service_stream
from graphlife.devices.cuda.transports import HostMemory, PeerMemory

_BUSY = cu.CUresult.CUDA_ERROR_NOT_READY


class CudaDevice:
    def __init__(self, index: int) -> None:
        torch.cuda.init()
        self.name = torch.device("cuda", index)
        self.capacity = torch.cuda.get_device_properties(index).total_memory
        self.transports: Mapping[str, Transport] = {
            "peer": PeerMemory(index),
            "host": HostMemory(index),
        }
        self._index = index
        self._streams = CaptureStreams(index)
        self._can_poll = call(cu.cuDriverGetVersion) >= 12050  # has cuCtxRecordEvent

    def new_graph(self, name: str, pool: object, scope: Hashable, timeout: float) -> OwnCudaGraph:
        return OwnCudaGraph(self._index, self._streams, scope, pool)

    def new_pool(self) -> object:
        return torch.cuda.graph_pool_handle()

    def is_capturing(self) -> bool:
        if stream := self.stream():
            status, capture = cu.cuStreamIsCapturing(stream)
        else:  # the default stream is that of the current context
            with context(self._index):
                status, capture = cu.cuStreamIsCapturing(stream)
        # A lost context captures nothing; the wait for the device reports it.
        idle = cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
        return bool(status == cu.CUresult.CUDA_SUCCESS and capture != idle)

    def setting_up(self) -> contextlib.AbstractContextManager[object]:
        return outside_capture(self._index)

    def stream(self) -> int:
        return _torch_compat.current_raw_stream(self._index)

    def is_stream_idle(self) -> bool:
        return torch.cuda.current_stream(self._index).query()

    def wait_stream(self, stream: int) -> None:
        torch.cuda.current_stream(self._index).wait_stream(as_stream(self._index, stream))

    def synchronize(self, deadline: Deadline) -> None:
        status = self._poll(deadline) if self._can_poll else self._block(deadline)
        if status == _BUSY:
            raise DeadlineExceeded(
                f"{self.name} is still busy after {deadline.seconds:g} s. Look for a collective "
                "that a peer never joined; if the work is only slow, raise the timeout."
            )
        if "STREAM_CAPTURE" in status.name:
            raise GraphlifeError(
                f"cannot wait for {self.name} while another thread captures a graph on it. "
                "CUDA allows one capture at a time in a process: take turns."
            )
        if status != cu.CUresult.CUDA_SUCCESS:
            raise repair.lost(self._index, status.name)

    def collect_garbage(self) -> None:
        """Run a full collection only if it may free a graph's pool: it costs several captures."""
        gc.collect(2 if external.may_hold_memory() else 1)

    def allocate(self, nbytes: int) -> torch.UntypedStorage:
        # torch draws on a graph's pool for the streams that are capturing it, and only for those.
        aside = service_stream(self._index) if self.is_capturing() else None
        staying = pages.unpausable() if aside else contextlib.nullcontext()
        with outside_capture(self._index), torch.cuda.stream(aside), staying:
            return torch.UntypedStorage(nbytes, device=self.name)

    def record_stream(self, tensor: torch.Tensor) -> None:
        tensor.record_stream(torch.cuda.current_stream(self._index))

    def reserved_bytes(self) -> int:
        return reserved_bytes(self._index)

    def reclaim(self) -> None:
        empty_caches()

    def generators(self) -> tuple[torch.Generator, ...]:
        return torch.default_generator, torch.cuda.default_generators[self._index]

    def save_stream(self) -> Callable[[], None]:
        stream, device = current_stream(self._index), torch.cuda.current_device()

        def restore() -> None:
            torch.cuda.set_stream(stream)
            torch.cuda.set_device(device)

        return restore

    def flags(self) -> MappedFlags:
        return MappedFlags(self._index)

    def stream_writer(self, words: "ctypes.Array[ctypes.c_uint32]") -> marks.CudaStreamWriter:
        return marks.CudaStreamWriter(self._index, words)

    def fault(self) -> str | None:
        return marks.fault(self._index)

    def _poll(self, deadline: Deadline) -> cu.CUresult:
        """Wait by polling an event. A thread's start would be most of our cost for a graph."""
        with outside_capture(self._index):
            status, event = cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            if status != cu.CUresult.CUDA_SUCCESS:
                return status
            try:
                (status,) = cu.cuCtxRecordEvent(call(cu.cuCtxGetCurrent), event)
                if status != cu.CUresult.CUDA_SUCCESS:
                    return status
                if (status := cu.cuEventQuery(event)[0]) == _BUSY:
                    deadline.poll(lambda: cu.cuEventQuery(event)[0] != _BUSY)
                    (status,) = cu.cuEventQuery(event)
                return status
            finally:
                cu.cuEventDestroy(event)  # fails only on a lost context, which is being reported

    def _block(self, deadline: Deadline) -> cu.CUresult:
        def wait() -> cu.CUresult:
            with context(self._index):
                return cu.cuCtxSynchronize()[0]

        return waiting.result() if deadline.wait(waiting := in_background(wait)) else _BUSY
