"""Latency of bf16 all-reduces: against rivals, fused, over host memory, and of their checks."""

import functools
import itertools
import statistics
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory as symmetric_memory

import graphlife
from benchmarks import rivals
from benchmarks.comparison import WORLDS, Comparison, every_rank, on_ranks, verdict
from graphlife.comm import calibration, kernels_cuda
from graphlife.comm.schedules import Operation

KIBS = (8, 16, 32, 64, 128, 256, 512, 1024)
LARGEST = KIBS[-1] << 10
HIDDEN = 4096
EPS = 1e-6
ROWS_ON_ONE_GPU = 128
"""Of all ranks together, for FlashInfer's fused norm. Its blocks must all run at once."""


def _ours(comparison, me, **options):
    make = functools.partial(graphlife.OneShotAllReduce, me.group, max_bytes=LARGEST, **options)
    return comparison.variants(make, [Operation.ALL_REDUCE])


def _flashinfer_variants(world, nbytes):
    """Its tuner's grids of up to 16 blocks, but for those that are mostly idle or far too small."""
    variants = range({2: 2, 4: 3, 8: 4}[world])
    grids = itertools.product((1, 2, 4, 8, 16), (64, 128, 256, 512, 1024))
    for variant, (blocks, threads) in itertools.product(variants, grids):
        is_legal = (world, variant) != (8, 1) or blocks % 4 == 0
        if is_legal and 1 / 4 <= nbytes / (16 * blocks * threads) <= 16:
            yield variant, blocks, threads


def _compare(library, me):
    flashinfer = rivals.Rival(me, library, LARGEST // 2)
    staging = symmetric_memory.empty(LARGEST // 2, dtype=torch.bfloat16, device=me.device)
    symmetric_memory.rendezvous(staging, me.group.group_name)

    def measure(kib, is_chained):
        parts = every_rank(me, kib << 9)
        x, out = torch.empty_like(parts[0]).copy_(parts[me.rank]), torch.empty_like(parts[0])

        def as_call(collective, *arguments):
            def call():
                collective(*arguments)
                if is_chained:  # makes the next input from this result, and keeps the sum as it is
                    torch.mul(out, 1 / me.world_size, out=x)
                return out

            return call

        schedules = {name: as_call(reduce.all_reduce, x, out) for name, reduce in ours.items()}
        one_shot = torch.ops.symm_mem.one_shot_all_reduce_copy_out
        candidates = {
            "default": {"": schedules.pop("default")},
            "graphlife": schedules,
            "FlashInfer": {
                variant: as_call(flashinfer.launch, "all_reduce", x, out, len(x), *variant)
                for variant in _flashinfer_variants(me.world_size, x.nbytes)
            },
            "torch": {"": as_call(one_shot, staging[: len(x)], x, "sum", me.group.group_name, out)},
        }
        expected = parts.float().sum(0).to(x.dtype)
        return comparison.run(candidates, expected, lambda: x.copy_(parts[me.rank]))

    with Comparison(me) as comparison:
        ours = _ours(comparison, me)
        return {cell: measure(*cell) for cell in itertools.product(KIBS, (False, True))}


def latency():
    job = functools.partial(_compare, rivals.build("flashinfer"))
    ratios, chained = {"graphlife": [], "default": []}, []
    for world_size in WORLDS:
        cells, where = on_ranks(job, world_size)
        for (kib, is_chained), best in cells.items():
            us = {candidate: time for candidate, (_, time) in best.items()}
            for candidate, found in ratios.items():
                found.append(us["FlashInfer"] / us[candidate])
            chained += ratios["default"][-1:] * is_chained
            figure = (
                f"all-reduce, {where}, {kib} KiB, {'chained' if is_chained else 'back to back'}: "
                f"torch {us['torch']:.2f} us, FlashInfer {us['FlashInfer']:.2f} "
                f"{best['FlashInfer'][0]}, graphlife {us['default']:.2f}, "
                f"at its best schedule {us['graphlife']:.2f} ({best['graphlife'][0]})"
            )
            if kib == 8 and not is_chained:
                ratio = us["torch"] / us["default"]
                yield f"{figure}: {ratio:.2f} times torch's (target: at least 1.8)", ratio >= 1.8
            else:
                yield figure, None
    yield verdict("all-reduce against FlashInfer", ratios["default"], 1.25, 0.95)
    yield verdict("the same, in the chained cells", chained, 1.1)
    yield verdict("all cells, each at its best schedule", ratios["graphlife"])


def _add_rms_norm(x, residual, weight):
    total = x + residual
    wide = total.float()
    scale = wide.square().mean(-1, keepdim=True).add(EPS).rsqrt()
    return (wide * scale * weight).to(x.dtype), total


def _compare_norm(library, me):
    compiled = torch.compile(_add_rms_norm, dynamic=False)
    most = ROWS_ON_ONE_GPU // me.world_size
    flashinfer = rivals.Rival(me, library, most * HIDDEN)
    flashinfer.launch("prepare")
    torch.cuda.synchronize()
    dist.barrier()

    def measure(rows):
        parts, residual = every_rank(me, rows, HIDDEN), every_rank(me, rows, HIDDEN)[0].flip(1)
        x, operands = parts[me.rank], (residual, every_rank(me, HIDDEN)[0])
        reduce, (total, normed) = ours["default"], x.new_empty(2, *x.shape)

        def theirs():
            flashinfer.launch("all_reduce_norm", x, *operands, total, normed, rows, HIDDEN)
            return normed

        candidates = {
            "fused": {"": lambda: reduce.all_reduce_add_rms_norm(x, *operands, EPS)[0]},
            "apart": {"": lambda: compiled(reduce.all_reduce(x), *operands)[0]},
        }
        if rows <= most:
            candidates["FlashInfer"] = {"": theirs}
        expected = _add_rms_norm(parts.float().sum(0).to(x.dtype), *operands)[0]
        return comparison.run(candidates, expected)

    with Comparison(me) as comparison:
        ours = _ours(comparison, me)
        return {rows: measure(rows) for rows in (1, 8, 32, 128)}


def norm():
    job = functools.partial(_compare_norm, rivals.build("flashinfer_norm"))
    for world_size in WORLDS:
        cells, where = on_ranks(job, world_size)
        for rows, best in cells.items():
            us = {candidate: time for candidate, (_, time) in best.items()}
            theirs = f", FlashInfer's {us['FlashInfer']:.2f}" if "FlashInfer" in us else ""
            yield (
                f"norm, {where}, {rows} x {HIDDEN}: all-reduce and compiled norm "
                f"{us['apart']:.2f} us, fused {us['fused']:.2f} (target: less){theirs}",
                us["fused"] < us["apart"],
            )


def _compare_host(me):
    def measure(kib):
        parts = every_rank(me, kib << 9)
        candidates = {
            name: {"": functools.partial(reduce.all_reduce, parts[me.rank])}
            for name, reduce in ours.items()
        }
        return comparison.run(candidates, parts.float().sum(0).to(parts.dtype))

    with Comparison(me) as comparison:
        ours = _ours(comparison, me, transport="host")
        return {kib: measure(kib) for kib in (8, 64)}


def host():
    for world_size in WORLDS:
        cells, where = on_ranks(_compare_host, world_size)
        for kib, best in cells.items():
            times = ", ".join(f"{name} {best[name][1]:.2f}" for name in sorted(best))
            figure = f"host memory, {where}, {kib} KiB, in us: {times}"
            if (world_size, kib) == (2, 8):
                yield f"{figure} (target: at most 5 by default)", best["default"][1] <= 5
            else:
                yield figure, None


def unchecked_kernels():
    """Kernels that are built in this context do not compare calls, and get no description."""
    files = kernels_cuda.sources()
    shorter = files["call.cuh"].replace("DESCRIPTION_BYTES / 4", "1")
    files["call.cuh"] = shorter + (rivals.HERE / "unchecked.cuh").read_text()
    return mock.patch.object(kernels_cuda, "sources", lambda: files)


def _compare_identity(transport, me):
    def measure(kib, is_chained):
        parts = every_rank(me, kib << 9)
        x, out = parts[me.rank].clone(), torch.empty_like(parts[0])

        def call(reduce):
            reduce.all_reduce(x, out)
            if is_chained:
                torch.mul(out, 1 / me.world_size, out=x)
            return out

        options = {"max_bytes": LARGEST, "transport": transport}
        with calibration.override({}):
            checked = graphlife.OneShotAllReduce(me.group, **options)
            with unchecked_kernels():  # one for each size, so that its calls have one grid
                unchecked = graphlife.OneShotAllReduce(me.group, **options)
        candidates = {
            "checked": {"": functools.partial(call, checked)},
            "unchecked": {"": functools.partial(call, unchecked)},
        }
        with Comparison(me) as comparison:
            expected = parts.float().sum(0).to(x.dtype)
            return comparison.run(candidates, expected, lambda: x.copy_(parts[me.rank]))

    kibs = (8, 64, 256) if transport == "peer" else (8,)
    return {cell: measure(*cell) for cell in itertools.product(kibs, (False, True))}


def identity():
    ratios = []
    for transport, world_size in itertools.product(("peer", "host"), WORLDS):
        cells, where = on_ranks(functools.partial(_compare_identity, transport), world_size)
        for (kib, is_chained), best in cells.items():
            checked, unchecked = best["checked"][1], best["unchecked"][1]
            ratios.append(checked / unchecked)
            yield (
                f"identity, {transport} memory, {where}, {kib} KiB, "
                f"{'chained' if is_chained else 'back to back'}: {checked:.2f} us, "
                f"{unchecked:.2f} without ({ratios[-1] - 1:+.1%})",
                None,
            )
    cost, worst = statistics.geometric_mean(ratios) - 1, max(ratios) - 1
    figure = f"a call's identity costs {cost:.1%} in geometric mean, {worst:.1%} at worst"
    yield f"{figure} (target: at most 3% in the mean)", cost <= 0.03
