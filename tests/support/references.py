"""Calls of every operation, each with inputs for any seed and a check against float64."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

HALVES = [torch.float16, torch.bfloat16]
DTYPES = [*HALVES, torch.float32]
LARGEST_SUM = 1_200_004
"""Enough for a second round of every loop in the kernel, and no whole number of packs."""
EPS = 1e-5


class Case(NamedTuple):
    """``call(communicator, *inputs(seed))`` returns what ``check(seed, result)`` takes."""

    inputs: Callable
    call: Callable
    check: Callable


def _random(me, seed, shape, dtype):
    """Every rank's, stacked."""
    generator = torch.Generator(me.device).manual_seed(seed)
    return torch.randn(me.world_size, *shape, generator=generator, device=me.device).to(dtype)


def assert_rounded(found, exact, dtype):
    """No further from float64 than one rounding, and fp32 arithmetic before it."""
    assert found.dtype == dtype
    tolerance = torch.finfo(dtype).eps / 2 + 2e-6
    torch.testing.assert_close(found.double(), exact, rtol=tolerance, atol=5e-6)


def same_bits(one, other):
    bits = (tensor.contiguous().view(-1).view(torch.uint8) for tensor in (one, other))
    return (one.shape, one.dtype) == (other.shape, other.dtype) and torch.equal(*bits)


def _in_rank_order(parts):
    return functools.reduce(torch.add, parts.float()).to(parts.dtype)


def sum_case(me, size, dtype):
    parts = functools.partial(_random, me, shape=(size,), dtype=dtype)

    def check(seed, total):
        assert_rounded(total, parts(seed).double().sum(0), dtype)
        assert same_bits(total, _in_rank_order(parts(seed)))

    return Case(lambda s: [parts(s)[me.rank].clone()], lambda r, x: r.all_reduce(x), check)


def norm_case(me, shape, dtype):
    parts = functools.partial(_random, me, shape=shape, dtype=dtype)

    def inputs(seed):
        weight = _random(me, seed + 200, shape[-1:], dtype)[0]
        return [parts(seed)[me.rank], parts(seed + 100)[0], weight]

    def check(seed, result):
        (normed, new_residual), (_, residual, weight) = result, inputs(seed)
        assert same_bits(new_residual, _in_rank_order(parts(seed)) + residual)
        exact = torch.nn.functional.rms_norm(
            new_residual.double(), shape[-1:], weight.double(), EPS
        )
        assert_rounded(normed, exact, dtype)

    return Case(inputs, lambda reduce, *x: reduce.all_reduce_add_rms_norm(*x, EPS), check)


def _laid_out(tensor, layout):
    """``[B, H, ...]`` as a view of other memory."""
    if layout == "head-major":
        return tensor.transpose(0, 1).contiguous().transpose(0, 1)
    if layout == "dense":
        return tensor.clone()
    margin = 16 if layout == "strided" else 1
    frame = tensor.new_empty(*tensor.shape[:-1], tensor.shape[-1] + 2 * margin)
    return frame[..., margin:-margin].copy_(tensor)


def _layout(me, number):
    """Ranks need not agree on it."""
    return ["dense", "head-major", "strided", "unaligned"][(number + me.rank) % 4]


def gather_case(me, shape, dtype, layout=0):
    parts = functools.partial(_random, me, shape=shape, dtype=dtype)

    def check(seed, gathered):
        expected = torch.cat(list(parts(seed).view(torch.uint8)), dim=1).view(dtype)
        assert gathered.is_contiguous() and same_bits(gathered, expected)

    def inputs(seed):
        return [_laid_out(parts(seed)[me.rank], _layout(me, layout))]

    return Case(inputs, lambda exchange, q: exchange.all_gather_heads(q), check)


def merge_case(me, shape, dtype, base, layout=0, **options):
    """A third of the shards are empty, and hold NaN."""
    share = shape[1] // me.world_size
    ours, nats = slice(me.rank * share, (me.rank + 1) * share), 1 if base == "e" else math.log(2)

    def shards(seed):
        outs, lses = (
            _random(me, seed, shape, dtype),
            _random(me, seed + 1, shape[:2], torch.float32),
        )
        is_empty = _random(me, seed + 2, shape[:2], torch.float32) > 0.43
        outs = outs.masked_fill(is_empty.unsqueeze(-1), torch.nan)
        return outs, (3 * lses + 100).masked_fill(is_empty, -torch.inf)  # exp(100) overflows fp32

    def check(seed, result):
        outs, lses = (tensor[:, :, ours].double() for tensor in shards(seed))
        merged = result[0] if options.get("return_lse") else result
        weights = (lses * nats).softmax(0).nan_to_num(0).unsqueeze(-1)
        assert_rounded(merged, (outs.nan_to_num(0) * weights).sum(0), dtype)
        assert (merged.transpose(0, 1) if options.get("head_major") else merged).is_contiguous()
        if options.get("return_lse"):
            assert_rounded(result[1], (lses * nats).logsumexp(0) / nats, torch.float32)

    def inputs(seed):
        return [_laid_out(tensor[me.rank], _layout(me, layout)) for tensor in shards(seed)]

    return Case(inputs, lambda exchange, *x: exchange.lse_reduce(*x, base=base, **options), check)


def sum_cases(me):
    sizes = [(n, d) for d in DTYPES for n in (0, 1, 7, 4099, LARGEST_SUM // d.itemsize)]
    shapes = [(1, 4096), (3, 5, 64), (17, 1032), (600, 8), (2, 21), (20_000,), (0, 8), (31, 8192)]
    shapes += [(20, 256), (31, 4096), (5, 4104)]  # two rows to a block; a row that ends in a warp
    norms = [norm_case(me, shape, DTYPES[n % 3]) for n, shape in enumerate(shapes)]
    norms += [norm_case(me, (33, 520), dtype) for dtype in DTYPES]
    apart = [(35_000, 8), (67, 4104), (3, 50_000)]  # too large for one launch
    norms += [norm_case(me, *case) for case in zip(apart, DTYPES, strict=True)]
    return [sum_case(me, *size) for size in sizes] + norms


def dcp_cases(me, max_tokens, num_heads, head_dim, query_dim):
    cases = []
    for n, tokens in enumerate((1, max_tokens, 0, 3)):
        query = (tokens, num_heads // me.world_size, query_dim)
        out, options = (tokens, num_heads, head_dim), {"return_lse": n < 3, "head_major": n == 1}
        cases += [
            gather_case(me, query, HALVES[n % 2], n),
            gather_case(me, query, [torch.float8_e4m3fn, torch.float8_e5m2][n % 2], n + 1),
            merge_case(me, out, HALVES[n % 2], "e", n, **options),
            merge_case(me, out, HALVES[1 - n % 2], "2", n + 1, **options),
        ]
    return cases


def exercise(owner, communicator, cases, label="all"):
    """Eager and then replayed on other inputs, which must stay as they are. Returns the results."""
    inputs = [case.inputs(0) for case in cases]
    eager = [case.call(communicator, *x) for case, x in zip(cases, inputs, strict=True)]
    with owner.capture(label) as graph:
        replayed = [case.call(communicator, *x) for case, x in zip(cases, inputs, strict=True)]
    for case, tensors in zip(cases, inputs, strict=True):
        for tensor, old, new in zip(tensors, case.inputs(0), case.inputs(10), strict=True):
            assert same_bits(tensor, old)
            tensor.copy_(new)
    graph.replay()
    for case, first, second in zip(cases, eager, replayed, strict=True):
        case.check(0, first)
        case.check(10, second)
    return replayed
