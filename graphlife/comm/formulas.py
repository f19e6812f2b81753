"""The kernels' arithmetic and packing in torch operators, for the fallback and the CPU device."""

import math

import torch
from torch import Tensor

from graphlife.comm.backend import Base
from graphlife.core.storages import as_bytes


def spoil(*results: Tensor) -> None:
    """Fill the results of a failed call with NaN, if their dtype has one."""
    for result in results:
        if result.is_floating_point() or result.is_complex():
            result.fill_(torch.nan)


def _at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = _at_least_fp32(x)
    return (wide * wide.square().mean(-1, keepdim=True).add(eps).rsqrt() * weight).to(x.dtype)


def join_heads(parts: Tensor, gathered: Tensor) -> None:
    """Fill ``gathered`` from the bytes of every rank's ``[B, H/N, D]``, a row of ``parts`` each."""
    world, tokens = len(parts), len(gathered)
    by_token = as_bytes(gathered).view(tokens, world, -1)
    by_token.copy_(parts.view(world, tokens, -1).transpose(0, 1))


def split_heads(out: Tensor, lse: Tensor, world: int) -> Tensor:
    """Return a row of bytes for each rank: the outputs of its heads, then their LSEs."""
    by_rank = (t.unflatten(1, (world, -1)).transpose(0, 1) for t in (out, lse))
    return torch.cat([as_bytes(t).view(world, -1) for t in by_rank], dim=1)


def merge_shards(parts: Tensor, base: Base, merged: Tensor, merged_lse: Tensor) -> None:
    """Merge one row of `split_heads` from each rank. ``merged_lse`` may be empty."""
    pieces = parts.tensor_split([merged.nbytes], 1)
    outs, lses = (piece.clone(memory_format=torch.contiguous_format) for piece in pieces)
    outs = _at_least_fp32(outs.view(-1).view(merged.dtype).view(len(parts), *merged.shape))
    lses = lses.view(-1).view(torch.float32).view(outs.shape[:3]).to(outs.dtype)
    scale = 1.0 if base == "e" else math.log(2)

    is_empty = ~lses.isfinite()
    peak = lses.masked_fill(is_empty, -torch.inf).amax(0)
    weights = ((lses - peak) * scale).exp().masked_fill(is_empty, 0)
    total = weights.sum(0).clamp(min=1)  # the peak's own weight; less only if all are empty
    weighted = (outs * weights.unsqueeze(-1)).masked_fill(is_empty.unsqueeze(-1), 0)
    merged.copy_(weighted.sum(0) / total.unsqueeze(-1))
    if merged_lse.numel():
        merged_lse.copy_(peak + total.log() / scale)
