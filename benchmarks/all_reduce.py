"""Latency of an 8 KiB bf16 all-reduce: graphlife's kernel and torch's symmetric-memory one-shot."""

import contextlib
import functools

import torch
import torch.distributed as dist
from mps import shared_gpu
from timing import paired
from torch.distributed import _symmetric_memory as symmetric_memory

import graphlife
from graphlife.testing import run_ranks

ELEMENTS = 4096
CALLS = 50
REPLAYS = 10


def _time_calls(me):
    """Both take an ordinary tensor and fill another. Each graph holds back-to-back calls."""
    generator = torch.Generator().manual_seed(0)
    parts = torch.randn(me.world_size, ELEMENTS, generator=generator).to(me.device, torch.bfloat16)
    x, out = parts[me.rank].clone(), torch.empty_like(parts[0])
    reduce = graphlife.OneShotAllReduce(me.group)
    staging = symmetric_memory.empty(ELEMENTS, dtype=x.dtype, device=me.device)
    symmetric_memory.rendezvous(staging, me.group.group_name)
    calls = {
        "graphlife": lambda: reduce.all_reduce(x, out),
        "torch": lambda: torch.ops.symm_mem.one_shot_all_reduce_copy_out(
            staging, x, "sum", me.group.group_name, out
        ),
    }
    with graphlife.CaptureSession("benchmark", group=me.group) as session:
        for name, call in calls.items():
            call()
            with session.capture(name):
                for _ in range(CALLS):
                    call()

    def seconds_per_call(graph):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        out.fill_(torch.nan)
        dist.barrier()
        graph.replay()  # lines the ranks up on the device
        start.record()
        for _ in range(REPLAYS):
            graph.replay()
        end.record()
        end.synchronize()
        torch.testing.assert_close(out, parts.float().sum(0).to(x.dtype), rtol=0.02, atol=0.05)
        return start.elapsed_time(end) / 1e3 / (REPLAYS * CALLS)

    with contextlib.closing(reduce), contextlib.closing(session):
        graphs = session.graphs.items()
        return paired({name: functools.partial(seconds_per_call, g) for name, g in graphs}, 21)


def latency():
    for world_size in (2, 4, 8):
        with shared_gpu(world_size) as mps:
            env = {**mps, "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}
            results = run_ranks(_time_calls, world_size, device="cuda", env=env)
        ours, theirs = (max(r[name] for r in results) * 1e6 for name in ("graphlife", "torch"))
        where = "sharing a GPU, so with no PCIe link" if mps else "a GPU each"
        yield (
            f"all-reduce, 8 KiB, {world_size} ranks ({where}): torch {theirs:.2f} us, graphlife "
            f"{ours:.2f} us, {theirs / ours:.2f} times as fast (target: at least 1.8)",
            theirs / ours >= 1.8,
        )
