"""Latency of the DCP collectives in bf16, against the kernels of b12x and vLLM."""

import contextlib
import functools
import importlib.util
import itertools

import torch

import graphlife
from benchmarks import rivals
from benchmarks.comparison import WORLDS, Comparison, every_rank, on_ranks, verdict
from graphlife.comm.schedules import Operation

HEADS, DIM, QUERY_DIM = 32, 512, 576
BATCHES = (1, 2, 4, 8, 16, 32)


def _b12x_grids(world):
    """Up to its limit of 64 blocks, as long as those of all ranks fit on one GPU."""
    grids = itertools.product((4, 8, 16, 32, 64), (64, 128, 256, 512))
    return [(blocks, threads) for blocks, threads in grids if blocks * world <= 128]


def _shards(me, tokens):
    """Every rank's outputs and LSEs, and this rank's share of their merge."""
    outs, share = every_rank(me, tokens, HEADS, DIM), HEADS // me.world_size
    lses = every_rank(me, tokens, HEADS, dtype=torch.float32)
    merged = (outs * lses.softmax(0).unsqueeze(-1)).sum(0).to(outs.dtype)
    return outs, lses, merged[:, me.rank * share :][:, :share].contiguous()


def _compare(library, me):
    b12x, share = rivals.Rival(me, library, BATCHES[-1] * HEADS * QUERY_DIM), HEADS // me.world_size
    geometry = {"num_heads": HEADS, "head_dim": DIM, "query_dim": QUERY_DIM}
    make = functools.partial(graphlife.DcpExchange, me.group, max_tokens=BATCHES[-1], **geometry)

    def measure(name, inputs, expected, is_chained, **options):
        result, used = torch.empty_like(expected), torch.empty_like(expected)

        def as_call(collective, *arguments, **keywords):
            call = functools.partial(collective, *arguments, **keywords)
            return (lambda: torch.mul(call(), 1, out=used)) if is_chained else call

        def theirs(*grid):
            b12x.launch(name, *inputs, result, *inputs[0].shape, *grid)
            return result

        schedules = {
            schedule: as_call(getattr(exchange, name), *inputs, **options)
            for schedule, exchange in ours.items()
        }
        candidates = {
            "default": {"": schedules.pop("default")},
            "graphlife": schedules,
            "b12x": {grid: as_call(theirs, *grid) for grid in _b12x_grids(me.world_size)},
        }
        return comparison.run(candidates, expected)

    def gather(tokens, is_chained):
        queries = every_rank(me, tokens, share, QUERY_DIM)
        expected = torch.cat(list(queries), dim=1)
        return measure("all_gather_heads", [queries[me.rank]], expected, is_chained)

    def merge(tokens, is_chained):
        outs, lses, expected = _shards(me, tokens)
        return measure("lse_reduce", [outs[me.rank], lses[me.rank]], expected, is_chained, base="e")

    with Comparison(me) as comparison:
        ours = comparison.variants(make, [Operation.ALL_GATHER_HEADS, Operation.LSE_REDUCE])
        cells = itertools.product((gather, merge), BATCHES, (False, True))
        return {(operation.__name__, *cell): operation(*cell) for operation, *cell in cells}


def latency():
    job = functools.partial(_compare, rivals.build("b12x"))
    ratios = {"graphlife": [], "default": []}
    for world_size in WORLDS:
        cells, where = on_ranks(job, world_size)
        for (operation, tokens, is_chained), best in cells.items():
            us = {candidate: time for candidate, (_, time) in best.items()}
            for candidate, found in ratios.items():
                found.append(us["b12x"] / us[candidate])
            yield (
                f"DCP {operation}, {where}, batch {tokens}, "
                f"{'chained' if is_chained else 'back to back'}: b12x {us['b12x']:.2f} us "
                f"{best['b12x'][0]}, graphlife {us['default']:.2f}, "
                f"at its best schedule {us['graphlife']:.2f} ({best['graphlife'][0]})",
                None,
            )
    yield verdict("DCP against b12x", ratios["default"], 2.2)
    yield verdict("the same, each cell at its best schedule", ratios["graphlife"])


def _compare_direct(me):
    from vllm.v1.attention.ops.dcp import DirectDCPA2AWorkspace

    from graphlife_vllm.empty_shards import masked

    share, most = HEADS // me.world_size, BATCHES[-1]
    vllm = DirectDCPA2AWorkspace(me.group, me.device, most, share, DIM)
    exchange = graphlife.DcpExchange(me.group, max_tokens=most, num_heads=HEADS, head_dim=DIM)

    def measure(tokens):
        outs, lses, expected = _shards(me, tokens)
        starts = torch.arange(tokens + 1, dtype=torch.int32, device=me.device)
        out, lse, batch = outs[me.rank], lses[me.rank], (torch.ones_like(starts[1:]), starts)

        def ours():
            return exchange.lse_reduce(out, masked(lse, *batch), base="e", return_lse=True)[0]

        theirs = functools.partial(vllm.lse_reduce, out, lse, True, *batch)
        return comparison.run({"graphlife": {"": ours}, "vLLM": {"": theirs}}, expected)

    with contextlib.closing(exchange), Comparison(me) as comparison:
        return {tokens: measure(tokens) for tokens in (1, 8, 32)}


def direct_merge():
    if not importlib.util.find_spec("vllm"):
        yield "vllm: it is not installed", None
        return
    for world_size in WORLDS[:2]:
        cells, where = on_ranks(_compare_direct, world_size)
        for tokens, best in cells.items():
            ours, theirs = best["graphlife"][1], best["vLLM"][1]
            times = f"vLLM's {theirs:.2f} us, graphlife {ours:.2f} (target: less)"
            yield f"MLA's direct merge, {where}, batch {tokens}: {times}", ours < theirs
