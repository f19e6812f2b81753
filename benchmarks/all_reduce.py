"""Latency of bf16 all-reduces: against FlashInfer and torch, fused, and over host memory."""

import functools
import itertools

import torch
from torch.distributed import _symmetric_memory as symmetric_memory

import graphlife
from benchmarks import rivals
from benchmarks.comparison import WORLDS, Track, every_rank, on_ranks, verdict
from graphlife.comm.schedules import Operation

KIBS = (8, 16, 32, 64, 128, 256, 512, 1024)
LARGEST = KIBS[-1] << 10
HIDDEN = 4096
EPS = 1e-6


def _ours(track, me, **options):
    make = functools.partial(graphlife.OneShotAllReduce, me.group, max_bytes=LARGEST, **options)
    return track.variants(make, [Operation.ALL_REDUCE])


def _flashinfer_variants(world, nbytes):
    """Its tuner's grids of up to 16 blocks, but for those that are mostly idle or far too small."""
    variants = range({2: 2, 4: 3, 8: 4}[world])
    grids = itertools.product((1, 2, 4, 8, 16), (64, 128, 256, 512, 1024))
    for variant, (blocks, threads) in itertools.product(variants, grids):
        is_legal = (world, variant) != (8, 1) or blocks % 4 == 0
        if is_legal and 1 / 4 <= nbytes / (16 * blocks * threads) <= 16:
            yield variant, blocks, threads


def _race(library, me):
    flashinfer = rivals.Rival(me, library, LARGEST // 2)
    staging = symmetric_memory.empty(LARGEST // 2, dtype=torch.bfloat16, device=me.device)
    symmetric_memory.rendezvous(staging, me.group.group_name)

    def race(kib, is_chained):
        parts = every_rank(me, kib << 9)
        x, out = torch.empty_like(parts[0]).copy_(parts[me.rank]), torch.empty_like(parts[0])

        def entrant(collective, *arguments):
            def call():
                collective(*arguments)
                if is_chained:  # makes the next input from this result, and keeps the sum as it is
                    torch.mul(out, 1 / me.world_size, out=x)
                return out

            return call

        schedules = {name: entrant(reduce.all_reduce, x, out) for name, reduce in ours.items()}
        one_shot = torch.ops.symm_mem.one_shot_all_reduce_copy_out
        teams = {
            "default": {"": schedules.pop("default")},
            "graphlife": schedules,
            "FlashInfer": {
                variant: entrant(flashinfer.launch, "all_reduce", x, out, len(x), *variant)
                for variant in _flashinfer_variants(me.world_size, x.nbytes)
            },
            "torch": {"": entrant(one_shot, staging[: len(x)], x, "sum", me.group.group_name, out)},
        }
        return track.race(teams, parts.float().sum(0).to(x.dtype), lambda: x.copy_(parts[me.rank]))

    with Track(me) as track:
        ours = _ours(track, me)
        return {cell: race(*cell) for cell in itertools.product(KIBS, (False, True))}


def latency():
    job = functools.partial(_race, rivals.build("flashinfer"))
    ratios = {"graphlife": [], "default": []}
    for world_size in WORLDS:
        cells, where = on_ranks(job, world_size)
        for (kib, is_chained), best in cells.items():
            us = {team: time for team, (_, time) in best.items()}
            for team, found in ratios.items():
                found.append(us["FlashInfer"] / us[team])
            figure = (
                f"all-reduce, {where}, {kib} KiB, {'chained' if is_chained else 'back to back'}: "
                f"torch {us['torch']:.2f} us, FlashInfer {us['FlashInfer']:.2f} "
                f"{best['FlashInfer'][0]}, graphlife {us['graphlife']:.2f} "
                f"({best['graphlife'][0]}), uncalibrated {us['default']:.2f}"
            )
            if kib == 8 and not is_chained:
                ratio = us["torch"] / us["default"]
                yield f"{figure}: {ratio:.2f} times torch's (target: at least 1.8)", ratio >= 1.8
            else:
                yield figure, None
    yield verdict("all-reduce against FlashInfer", ratios["graphlife"], 1.1, 0.95)
    yield verdict("the same, with the schedules meant for PCIe", ratios["default"])


def _add_rms_norm(x, residual, weight):
    total = x + residual
    wide = total.float()
    scale = wide.square().mean(-1, keepdim=True).add(EPS).rsqrt()
    return (wide * scale * weight).to(x.dtype), total


def _race_norm(me):
    compiled = torch.compile(_add_rms_norm, dynamic=False)

    def race(rows):
        parts, residual = every_rank(me, rows, HIDDEN), every_rank(me, rows, HIDDEN)[0].flip(1)
        x, operands = parts[me.rank], (residual, every_rank(me, HIDDEN)[0])
        calls = {
            "fused": lambda reduce: reduce.all_reduce_add_rms_norm(x, *operands, EPS)[0],
            "apart": lambda reduce: compiled(reduce.all_reduce(x), *operands)[0],
        }
        teams = {
            team: {name: functools.partial(call, reduce) for name, reduce in ours.items()}
            for team, call in calls.items()
        }
        return track.race(teams, _add_rms_norm(parts.float().sum(0).to(x.dtype), *operands)[0])

    with Track(me) as track:
        ours = _ours(track, me)
        return {rows: race(rows) for rows in (1, 8, 32, 128)}


def norm():
    for world_size in WORLDS:
        cells, where = on_ranks(_race_norm, world_size)
        for rows, best in cells.items():
            fused, apart = (best[team][1] for team in ("fused", "apart"))
            yield (
                f"norm, {where}, {rows} x {HIDDEN}: all-reduce and compiled norm {apart:.2f} us, "
                f"fused {fused:.2f} ({best['fused'][0]}; target: less)",
                fused < apart,
            )


def _race_host(me):
    def race(kib):
        parts = every_rank(me, kib << 9)
        teams = {
            name: {"": functools.partial(reduce.all_reduce, parts[me.rank])}
            for name, reduce in ours.items()
        }
        return track.race(teams, parts.float().sum(0).to(parts.dtype))

    with Track(me) as track:
        ours = _ours(track, me, transport="host")
        return {kib: race(kib) for kib in (8, 64)}


def host():
    for world_size in WORLDS:
        cells, where = on_ranks(_race_host, world_size)
        for kib, best in cells.items():
            times = ", ".join(f"{name} {best[name][1]:.2f}" for name in sorted(best))
            figure = f"host memory, {where}, {kib} KiB, in us: {times}"
            if (world_size, kib) == (2, 8):
                yield f"{figure} (target: at most 5 by default)", best["default"][1] <= 5
            else:
                yield figure, None
