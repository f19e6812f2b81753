"""CUDA and the CPU behind one interface, `graphlife.core.device.Device`. Private."""

import functools

import torch

from graphlife.core import capture
from graphlife.core.device import Device, factories
from graphlife.devices import nvtx
from graphlife.devices.cpu.device import CpuDevice


def register() -> None:
    capture.followers.append(nvtx.follow)
    cpu = CpuDevice()
    factories["cpu"] = lambda index: cpu
    factories["cuda"] = lambda index: _cuda(torch.cuda.current_device() if index is None else index)


@functools.cache
def _cuda(index: int) -> Device:
    # Imported on first use, so that the CPU device needs none of NVIDIA's packages.
    from graphlife.devices.cuda.device import CudaDevice

    return CudaDevice(index)
