"""Kernels that misbehave on purpose."""

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer


@triton.jit
def read(values, offset):
    """It checks no bounds, unlike torch's kernels."""
    tl.store(values, tl.load(values + tl.load(offset)))


@triton.jit
def wait(seconds):
    """Unlike ``torch.cuda._sleep``, it reads a clock that is the same on all SMs."""
    now = globaltimer()
    end = now + (seconds * 1e9).to(tl.int64)
    while now < end:
        now = globaltimer()
