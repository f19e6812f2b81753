"""What the communicators need from a device's kernels."""

import os
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from graphlife.comm.channel import MAX_RANKS, Channel
from graphlife.comm.layout import Layout
from graphlife.comm.schedules import Schedule
from graphlife.comm.symmetric_buffer import SymmetricBuffer
from graphlife.core.consensus.store_group import StoreGroup
from graphlife.core.errors import GraphlifeError

Base = Literal["e", "2"]

TOKEN = 0x5EED0000
"""A probe from one index to another writes ``TOKEN + sender * MAX_RANKS + receiver``."""


class Lane(NamedTuple):
    """Where and how one call runs. ``nbytes`` is its size before any padding."""

    channel: Channel
    layout: Layout
    schedule: Schedule
    nbytes: int


class Norm(NamedTuple):
    residual: Tensor
    weight: Tensor
    eps: float
    normed: Tensor


class Kernels(Protocol):
    """Tensors are not empty, and their rows are dense, whole packs on pack boundaries."""

    schedules: tuple[Schedule, ...]

    def all_reduce(self, lane: Lane, x: Tensor, total: Tensor, norm: Norm | None = None) -> None:
        """All contiguous. ``total`` may be ``x``; with a norm it gets the new residual."""

    def all_gather_heads(self, lane: Lane, q: Tensor, gathered: Tensor) -> None: ...

    def lse_reduce(
        self, lane: Lane, out: Tensor, lse: Tensor, base: Base, merged: Tensor, merged_lse: Tensor
    ) -> None:
        """``merged_lse`` is contiguous, or empty if it is not wanted."""

    def write_probe(self, mesh: SymmetricBuffer) -> None:
        """Write a token into every region, and wait until that is done."""

    def read_probe(self, mesh: SymmetricBuffer) -> list[int]:
        """The indices whose token has not come here, or at which ours cannot be read back."""


def load_kernels(
    source: str, device: torch.device, store_group: StoreGroup, timeout: float
) -> Kernels:
    """Those of ``kernels/<source>.cu``. A `RuntimeError` says why they cannot run here."""
    world, rank = len(store_group.ranks), store_group.ranks.index(store_group.rank)
    if not 2 <= world <= MAX_RANKS:
        raise GraphlifeError(f"it takes 2 to {MAX_RANKS} ranks, not {world}")
    if not hasattr(os, "memfd_create"):
        raise GraphlifeError("shared memory needs Linux")
    if device.type == "cpu":
        from graphlife.comm.kernels_cpu import CpuKernels

        return CpuKernels(timeout)
    from graphlife.comm.kernels_cuda import CudaKernels

    return CudaKernels(source, device.index, world, rank, timeout)
