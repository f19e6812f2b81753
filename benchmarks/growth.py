"""Whether a transaction's cost is linear in its graphs, whatever the collector's state."""

import functools
import gc
import time

import torch

import graphlife
from benchmarks.timing import paired
from graphlife.testing import run_ranks
from tests.support.collectors import COLLECTORS, collector

FEW = 200
"""Ten times as many are about what vLLM captures for a model of 8B."""


def _boot(device, state, graphs):
    """Seconds to capture, commit and close. Each graph has an input and an output of its own."""
    weight, kept = torch.ones(64, device=device), []
    pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else "pool"
    gc.collect()
    with collector(state):
        began = time.perf_counter()
        with graphlife.CaptureSession("boot", device=device) as boot:
            for number in range(graphs):
                x = torch.ones(64, device=device)
                with boot.capture(str(number), pool=pool):
                    kept.append((x, x * weight + 1))
        pinned = sum(resource.kind == "pinned" for resource in boot.resources)
        boot.close()
        seconds = time.perf_counter() - began
    if pinned != graphs + 1:
        raise RuntimeError(f"the audit pinned {pinned} of {graphs + 1} tensors")
    return seconds


def _measure(state, me):
    return paired({n: functools.partial(_boot, me.device, state, n) for n in (FEW, 10 * FEW)}, 7)


def collectors():
    for device in ["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"]:
        for state in COLLECTORS:
            job = functools.partial(_measure, state)
            few, many = run_ranks(job, 1, device=device, timeout=600)[0].values()
            yield (
                f"growth on {device}, collector {state}: {FEW} graphs take {few:.2f} s, and ten "
                f"times as many {many / few:.1f} times as long (target: at most 12)",
                many / few <= 12,
            )
