"""A kernel that checks no bounds, unlike torch's."""

import triton
import triton.language as tl


@triton.jit
def read(values, offset):
    tl.store(values, tl.load(values + tl.load(offset)))
