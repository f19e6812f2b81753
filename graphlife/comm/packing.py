"""Copies tensors into aligned 16-byte packs. Strides pick no route, since ranks' may differ."""

import torch
from torch import Tensor

from graphlife.comm.layout import PACK_BYTES


def is_packed(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.data_ptr() | tensor.nbytes) % PACK_BYTES


def packed(tensor: Tensor) -> Tensor:
    """Return ``tensor`` or a contiguous copy, flattened and padded if it ends within a pack."""
    if is_packed(tensor):
        return tensor
    if padding := -tensor.nbytes % PACK_BYTES // tensor.itemsize:
        return torch.nn.functional.pad(tensor.flatten(), (0, padding))
    return tensor.clone(memory_format=torch.contiguous_format)


def with_packed_rows(tensor: Tensor) -> Tensor:
    """Return ``tensor`` if its rows are dense and aligned, even with gaps between; else a copy."""
    *outer, inner = tensor.stride()
    offsets = (tensor.data_ptr(), *(stride * tensor.itemsize for stride in outer))
    if inner == 1 and not any(offset % PACK_BYTES for offset in offsets):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
