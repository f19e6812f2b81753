"""Apart from `launches`, since only a CUDA build of torch brings Triton."""

import triton
import triton.language as tl


@triton.jit
def triton_double(source, target, COUNT: tl.constexpr):
    offsets = tl.arange(0, COUNT)
    tl.store(target + offsets, 2 * tl.load(source + offsets))


def double(source, target):
    triton_double[(1,)](source, target, source.numel())
