"""The interface between the communicators and a device's kernels."""

from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from graphlife.comm.channel import Channel
from graphlife.comm.identity import Identity
from graphlife.comm.layout import Layout
from graphlife.comm.schedules import Schedule
from graphlife.comm.symmetric_buffer import SymmetricBuffer

Base = Literal["e", "2"]

PROBE_TOKEN = 0x5EED0000
"""A probe writes ``PROBE_TOKEN + sender * MAX_RANKS + receiver``, with indices in the group."""


class Call(NamedTuple):
    """Where and how one call runs, and which call it is."""

    channel: Channel
    layout: Layout
    schedule: Schedule
    identity: Identity


class Norm(NamedTuple):
    residual: Tensor
    weight: Tensor
    eps: float
    normed: Tensor


class Kernels(Protocol):
    """Callers pass non-empty tensors whose rows are dense, aligned and a whole number of packs."""

    schedules: tuple[Schedule, ...]
    is_worth_tuning: bool

    def all_reduce(self, call: Call, x: Tensor, total: Tensor, norm: Norm | None = None) -> None:
        """Sum contiguous tensors. ``total`` may be ``x``; with a norm it gets the new residual."""

    def all_gather_heads(self, call: Call, q: Tensor, gathered: Tensor) -> None: ...

    def lse_reduce(
        self, call: Call, out: Tensor, lse: Tensor, base: Base, merged: Tensor, merged_lse: Tensor
    ) -> None:
        """``merged_lse`` is contiguous, or empty if it is not wanted."""

    def compare(self, call: Call, *results: Tensor) -> None:
        """Send no data, but break the channel unless every rank makes this call."""

    def spoil(self, call: Call, *results: Tensor) -> None:
        """Make the dense ``results`` NaN if `compare` has failed, where that could not raise."""

    def write_probe(self, buffer: SymmetricBuffer) -> None:
        """Write a token into every region, and wait until that is done."""

    def read_probe(self, buffer: SymmetricBuffer) -> list[int]:
        """Return the indices whose token did not arrive, or where ours does not read back."""
