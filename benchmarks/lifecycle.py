"""What a transaction costs: per replay and per commit."""

import contextlib
import functools
import itertools
import mmap
import tempfile
import time
import types
from pathlib import Path

import torch
import torch.distributed as dist

import graphlife
from benchmarks.timing import paired
from graphlife.testing import run_ranks
from tests.support.mps import shared_gpu


def _time_replays(me):
    """Host time to launch a graph that has a channel: by torch alone, and with our checks."""
    x = torch.zeros(8, device=me.device)
    reduce = graphlife.OneShotAllReduce(me.group)
    bare = torch.cuda.CUDAGraph()
    with graphlife.CaptureSession("boot", group=me.group) as boot:
        with torch.cuda.graph(bare):
            x.add_(1)
            reduce.all_reduce(x, x)
        with boot.capture("own") as own:
            x.add_(1)
            reduce.all_reduce(x, x)

    def host_time(replay, calls=50):
        torch.cuda.synchronize()
        dist.barrier()
        began = time.perf_counter()
        for _ in range(calls):
            replay()
        return (time.perf_counter() - began) / calls

    ways = {
        "torch": types.MethodType(torch.cuda.CUDAGraph.replay, bare),
        "own graph": own.replay,
        "foreign graph, by its maker": bare.replay,
        "foreign graph, from .graphs": boot.graphs["foreign/0"].replay,
    }
    with contextlib.closing(reduce), contextlib.closing(boot):
        return paired({name: functools.partial(host_time, way) for name, way in ways.items()}, 200)


def replay():
    for what, stall, target in (
        ("the checks", "off", 0.5),
        ("the checks and the record", "", None),
    ):
        with shared_gpu(2) as env:
            env |= {"GRAPHLIFE_STALL": stall}
            seconds = run_ranks(_time_replays, 2, device="cuda", env=env)[0]
        for name in list(seconds)[1:]:
            added = (seconds[name] - seconds["torch"]) * 1e6
            line = f"replay, {name}: torch {seconds['torch'] * 1e6:.2f} us; {what} add {added:.2f}"
            if target is None:
                yield line, None
            else:
                yield f"{line} (target: at most {target})", added <= target


def _replay_a_million(me):
    """Returns the resident bytes and the time after each tenth."""
    x, found = torch.zeros(8, 1, device=me.device), []
    with graphlife.CaptureSession("boot", device=me.device, check="off") as boot:
        decode = boot.runner("decode", torch.neg, x, sizes=(1, 8))
    for _ in range(10):
        for n in range(100_000):
            decode(n % 8 + 1)
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        found.append((pages * mmap.PAGESIZE, time.perf_counter()))
    boot.close()
    return found


def million():
    device, seconds = "cuda" if torch.cuda.device_count() else "cpu", {}
    for stall in ("off", "60"):
        with tempfile.TemporaryDirectory() as logs:
            env = {"GRAPHLIFE_LOG_DIR": logs, "GRAPHLIFE_STALL": stall}
            (found,) = run_ranks(_replay_a_million, 1, device=device, env=env, timeout=600)
        seconds[stall] = min(b[1] - a[1] for a, b in itertools.pairwise(found)) / 100_000
    growth = (found[-1][0] - found[0][0]) >> 10
    yield f"a million replays: {growth} KiB more after the first tenth (target: 256)", growth <= 256
    added = (seconds["60"] - seconds["off"]) * 1e6
    yield f"a million replays: recording into a log folder adds {added:.1f} us to each", None


def _time_commits(me, count=40):
    """From the end of the ``with`` body, which all ranks reach together, to the block's."""
    x = torch.zeros(8, device=me.device)
    reduce = graphlife.OneShotAllReduce(me.group, device=me.device)
    commits, barriers = [], []
    for _ in range(count):
        with graphlife.CaptureSession("boot", group=me.group, device=me.device) as boot:
            with boot.capture("step"):
                reduce.all_reduce(x)
            dist.barrier()
            began = time.perf_counter()
        commits.append(time.perf_counter() - began)
        dist.barrier()
        began = time.perf_counter()
        dist.barrier()
        barriers.append(time.perf_counter() - began)
        boot.close()
    reduce.close()
    return commits, barriers


def commit():
    results = torch.tensor(run_ranks(_time_commits, 8, device="cuda", timeout=600))
    commits, barriers = results.amax(0) * 1e3
    yield (
        f"commit, 8 ranks, slowest rank: median {commits.median():.2f} ms, 90th percentile "
        f"{commits.quantile(0.9):.2f} ms (target: at most 5); "
        f"a gloo barrier takes {barriers.median():.2f} ms",
        bool(commits.median() <= 5),
    )
