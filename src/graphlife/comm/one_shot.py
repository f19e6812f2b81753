"""What the CUDA and CPU versions of the one-shot all-reduce share."""

from typing import Protocol

import attrs
import torch

from graphlife.resources.channel import Channel

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
PACK_BYTES = 16


@attrs.frozen
class Layout:
    """After its header, a region holds two alternating rows of one slot per peer."""

    world: int
    max_bytes: int

    @property
    def slot_bytes(self) -> int:
        return -(-self.max_bytes // 128) * 128  # whole cache lines

    @property
    def data_bytes(self) -> int:
        return 2 * (self.world - 1) * self.slot_bytes


class Kernel(Protocol):
    def launch(self, channel: Channel, x: torch.Tensor, out: torch.Tensor) -> None:
        """Sum contiguous ``x`` over the channel into contiguous ``out``, which may be ``x``."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
