"""Finds the `Device` that a ``device`` argument names."""

import functools

import torch

from graphlife.core.device import Device
from graphlife.core.errors import UsageError
from graphlife.devices.cpu.device import CpuDevice

DeviceLike = torch.device | str | int

_CPU = CpuDevice()


def resolve(device: DeviceLike | None, whose: str) -> Device:
    """Return the named device; by default the current GPU, else the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    remedy = "Pass 'cpu', 'cuda' or 'cuda:<index>'."
    try:
        name = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"the device of {whose} is {device!r}. {remedy}") from error
    if name.type == "cpu":
        return _CPU
    if name.type != "cuda":
        raise UsageError(f"the device of {whose} is {name}, which is not supported. {remedy}")
    if (name.index or 0) >= (count := torch.cuda.device_count()):
        raise UsageError(
            f"the device of {whose} is {name}, but torch sees {count} GPUs. "
            "Pass one that it sees, or 'cpu'."
        )
    return _cuda(torch.cuda.current_device() if name.index is None else name.index)


@functools.cache
def _cuda(index: int) -> Device:
    from graphlife.devices.cuda.device import CudaDevice  # the CPU needs none of NVIDIA's packages

    return CudaDevice(index)
