"""Kernel launches that torch's dispatcher never sees."""

import ctypes
import functools

import torch

from graphlife.devices.cuda.compiler import compile_cubin
from graphlife.devices.cuda.driver import call, cu, outside_capture

SOURCE = """
struct Job { int count; const float* from; float* to; };
extern "C" __global__ void untyped(const float* from, float* to) {
    to[threadIdx.x] = 2 * from[threadIdx.x];
}
__global__ void typed(const float* from, float* to) { to[threadIdx.x] = 2 * from[threadIdx.x]; }
__global__ void in_struct(Job job) { job.to[threadIdx.x] = 2 * job.from[threadIdx.x]; }
"""
SYMBOLS = {"untyped": "untyped", "typed": "_Z5typedPKfPf", "in_struct": "_Z9in_struct3Job"}
COUNT = 256


@functools.cache
def _module():
    major, minor = torch.cuda.get_device_capability()
    cubin = compile_cubin("launches", {"launches.cu": SOURCE}, f"sm_{major}{minor}", [])
    with outside_capture(torch.cuda.current_device()):
        return call(cu.cuModuleLoadData, cubin)


def double(source, target, kernel="untyped", *, packed=False):
    """Doubles ``COUNT`` floats, from one address to another."""
    function = call(cu.cuModuleGetFunction, _module(), SYMBOLS[kernel].encode())
    words = (ctypes.c_int64 * 3)(COUNT, source, target)
    start = ctypes.addressof(words) + 8 * (kernel != "in_struct")
    size = ctypes.c_size_t(24 if kernel == "in_struct" else 16)
    table = (ctypes.c_void_p * 2)(start, start + 8)
    extra = (ctypes.c_void_p * 5)(2, ctypes.addressof(size), 1, start, 0)
    arguments = (0, ctypes.addressof(extra)) if packed else (ctypes.addressof(table), 0)
    stream = torch.cuda.current_stream().cuda_stream
    call(cu.cuLaunchKernel, function, 1, 1, 1, COUNT, 1, 1, 0, stream, *arguments)


def double_in_child_graph(source, target):
    stream = torch.cuda.current_stream().cuda_stream
    with (
        outside_capture(torch.cuda.current_device()),
        torch.cuda.stream(torch.cuda.Stream(priority=-1)),
    ):
        side = torch.cuda.current_stream().cuda_stream
        call(cu.cuStreamBeginCapture, side, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        double(source, target)
        child = call(cu.cuStreamEndCapture, side)
    call(cu.cuGraphAddChildGraphNode, cu.cuStreamGetCaptureInfo(stream)[3], None, 0, child)
    call(cu.cuGraphDestroy, child)
