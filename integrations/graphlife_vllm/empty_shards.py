"""Masks the LSE of tokens that have no keys on this rank, in one launch where vLLM takes several.

This imports Triton, so only a worker that merges on a GPU imports it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


def masked(lse: Tensor, seq_lens: Tensor, query_start_loc: Tensor) -> Tensor:
    """Return a copy of ``lse`` with minus infinity for padding and for sequences of length 0."""
    result = torch.empty(lse.shape, dtype=lse.dtype, device=lse.device)
    (tokens, heads), lengths, ends = lse.shape, seq_lens.contiguous(), query_start_loc[1:]
    arguments = result, lse, *lse.stride(), lengths, ends.contiguous(), len(lengths)
    _mask[(tokens,)](*arguments, heads, triton.next_power_of_2(heads))
    return result


# No batch may need a new compilation, since it could come while the server runs.
@triton.jit(  # type: ignore[untyped-decorator]
    do_not_specialize=["token_stride", "head_stride", "sequences"],
    do_not_specialize_on_alignment=["lse", "lengths", "ends"],
)
def _mask(
    result: tl.tensor,
    lse: tl.tensor,
    token_stride: int,
    head_stride: int,
    lengths: tl.tensor,
    ends: tl.tensor,
    sequences: int,
    heads: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    token, sequence = tl.program_id(0), 0
    for first in range(0, sequences, 256):
        each = first + tl.arange(0, 256)
        has_ended = tl.load(ends + each, each < sequences, other=token + 1) <= token
        sequence += tl.sum(has_ended.to(tl.int32))
    has_keys = tl.load(lengths + sequence, sequence < sequences, other=0) != 0
    head = tl.arange(0, lanes)
    found = tl.load(lse + token * token_stride + head * head_stride, head < heads)
    tl.store(result + token * heads + head, tl.where(has_keys, found, float("-inf")), head < heads)
