"""Picks and loads the kernels for a device."""

import os

import torch

from graphlife.comm.backend import Kernels
from graphlife.comm.channel import MAX_RANKS
from graphlife.comm.kernels_cpu import CpuKernels
from graphlife.core.consensus.store_group import StoreGroup
from graphlife.core.errors import GraphlifeError


def load_kernels(source: str, device: torch.device, group: StoreGroup, timeout: float) -> Kernels:
    """Load ``kernels/<source>.cu``, or raise a `RuntimeError` that says why it cannot run here."""
    world, rank = len(group.ranks), group.ranks.index(group.rank)
    if not 2 <= world <= MAX_RANKS:
        raise GraphlifeError(f"it takes 2 to {MAX_RANKS} ranks, not {world}")
    if not hasattr(os, "memfd_create"):
        raise GraphlifeError("shared memory needs Linux")
    if device.type == "cpu":
        return CpuKernels(timeout)
    from graphlife.comm.kernels_cuda import CudaKernels  # imports cuda-bindings

    return CudaKernels(source, device.index, world, rank, timeout)
