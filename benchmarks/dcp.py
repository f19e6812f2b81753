"""Latency of the DCP collectives in bf16, against the kernels of b12x."""

import functools
import itertools

import rivals
import torch
from racing import WORLDS, Track, every_rank, on_ranks, verdict

import graphlife
from graphlife.comm.schedules import Operation

HEADS, DIM, QUERY_DIM = 32, 512, 576
BATCHES = (1, 2, 4, 8, 16, 32)
B12X_GRIDS = list(itertools.product((4, 8, 16), (64, 128, 256, 512)))


def _race(library, me):
    b12x, share = rivals.Rival(me, library, BATCHES[-1] * HEADS * QUERY_DIM), HEADS // me.world_size
    geometry = {"num_heads": HEADS, "head_dim": DIM, "query_dim": QUERY_DIM}
    make = functools.partial(graphlife.DcpExchange, me.group, max_tokens=BATCHES[-1], **geometry)

    def race(name, inputs, expected, **options):
        result = torch.empty_like(expected)

        def theirs(*grid):
            b12x.launch(name, *inputs, result, *inputs[0].shape, *grid)
            return result

        schedules = {
            schedule: functools.partial(getattr(exchange, name), *inputs, **options)
            for schedule, exchange in ours.items()
        }
        teams = {
            "default": {"": schedules.pop("default")},
            "graphlife": schedules,
            "b12x": {grid: functools.partial(theirs, *grid) for grid in B12X_GRIDS},
        }
        return track.race(teams, expected)

    def gather(tokens):
        queries = every_rank(me, tokens, share, QUERY_DIM)
        return race("all_gather_heads", [queries[me.rank]], torch.cat(list(queries), dim=1))

    def merge(tokens):
        outs = every_rank(me, tokens, HEADS, DIM)
        lses = every_rank(me, tokens, HEADS, dtype=torch.float32)
        merged = (outs * lses.softmax(0).unsqueeze(-1)).sum(0).to(outs.dtype)
        expected = merged[:, me.rank * share :][:, :share].contiguous()
        return race("lse_reduce", [outs[me.rank], lses[me.rank]], expected, base="e")

    with Track(me) as track:
        ours = track.variants(make, [Operation.ALL_GATHER_HEADS, Operation.LSE_REDUCE])
        return {(op.__name__, tokens): op(tokens) for op in (gather, merge) for tokens in BATCHES}


def latency():
    job, ratios = functools.partial(_race, rivals.build("b12x")), {"graphlife": [], "default": []}
    for world_size in WORLDS:
        cells, where = on_ranks(job, world_size)
        for (operation, tokens), best in cells.items():
            us = {team: time for team, (_, time) in best.items()}
            for team, found in ratios.items():
                found.append(us["b12x"] / us[team])
            yield (
                f"DCP {operation}, {where}, batch {tokens}: b12x {us['b12x']:.2f} us "
                f"{best['b12x'][0]}, graphlife {us['graphlife']:.2f} ({best['graphlife'][0]}), "
                f"uncalibrated {us['default']:.2f}",
                None,
            )
    yield verdict("DCP against b12x", ratios["graphlife"], 1.3)
    yield verdict("the same, with the schedules meant for PCIe", ratios["default"])
