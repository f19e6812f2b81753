"""Has a GPU write words of host memory, in order with the work on a stream."""

import ctypes

import torch

from graphlife import _torch_compat
from graphlife.devices.cuda.driver import DriverError, context, cu, outside_capture
from graphlife.devices.cuda.streams import service_stream

_NO_CONTEXT = int(cu.CUresult.CUDA_ERROR_INVALID_CONTEXT)
_HEALTHY = cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_NOT_READY
_SHARED = cu.CU_MEMHOSTREGISTER_DEVICEMAP | cu.CU_MEMHOSTREGISTER_PORTABLE


class CudaStreamWriter:
    """``words`` stay registered for good, since ending that would wait for the device."""

    def __init__(self, index: int, words: "ctypes.Array[ctypes.c_uint32]") -> None:
        self._index, self._words = index, words
        # It releases the GIL, since it blocks while the device's queue is full.
        self._write = ctypes.CDLL("libcuda.so.1").cuStreamWriteValue32_v2
        self._write.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint32, ctypes.c_uint32
        service_stream(index)  # for `fault`, which may have no working context to make it in
        with outside_capture(index):
            cu.cuMemHostRegister(ctypes.addressof(words), ctypes.sizeof(words), _SHARED)
            status, address = cu.cuMemHostGetDevicePointer(ctypes.addressof(words), 0)
        self._address = int(address) if status == cu.CUresult.CUDA_SUCCESS else None

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def stream(self) -> int:
        return _torch_compat.current_raw_stream(self._index)

    def write(self, stream: int, position: int, word: int) -> bool:
        if self._address is None:
            return False
        arguments = stream, self._address + 4 * position, word, 0
        if (status := self._write(*arguments)) == _NO_CONTEXT:  # the first CUDA call of a thread
            with context(self._index):
                status = self._write(*arguments)
        return not status


def fault(index: int) -> str | None:
    """Ask an idle stream, which gives the context's error if it has one."""
    try:
        with outside_capture(index):
            (status,) = cu.cuStreamQuery(service_stream(index).cuda_stream)
    except DriverError as error:  # any call may give that error
        return str(error).rpartition(" ")[2]
    return None if status in _HEALTHY else str(status.name)
