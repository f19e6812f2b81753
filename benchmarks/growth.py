"""Whether a transaction's cost is linear in its graphs, sessions, resources and checkpoints."""

import functools
import gc
import time
import types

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


def _session(name="boot"):
    return graphlife.CaptureSession(name, device="cpu")


def _lookups(count):
    with _session() as boot:
        for number in range(count):
            with boot.capture(str(len(boot.graphs))):
                pass
            boot.graphs[str(number)].replay()
    boot.close()


def _siblings(count):
    with _session() as boot:
        for number in range(count):
            with _session(str(number)) as inner, inner.capture("step"):
                pass
            with boot.capture(str(number)):
                pass
    boot.close()


def _closings(count):
    sessions = [_session(str(number)) for number in range(count)]
    with _session() as boot:
        for inner in sessions:
            with inner:
                inner.defer("undo", int)
    for inner in reversed(sessions):
        inner.close()
    boot.close()


def _records(count):
    with _session() as boot:
        for number in range(count):
            boot.record(
                types.SimpleNamespace(kind="table", name=str(number), nbytes=0, release=int)
            )
            repr(boot)
    boot.close()


def _checkpoints(count):
    with _session() as boot:
        for _ in range(count):
            boot.defer("kept", int)
            mark = boot.checkpoint()
            boot.defer("undone", int)
            boot.rollback(mark)
    boot.close()


PATTERNS = {
    "graphs that are each looked up": (_lookups, 3000),
    "sibling sessions with a graph each": (_siblings, 2000),
    "sessions that are closed one by one": (_closings, 2000),
    "calls of record() and repr()": (_records, 20_000),
    "checkpoints that are rolled back to": (_checkpoints, 2000),
}
"""Each job, and how many times it does its thing. The tests count the work of the same jobs."""


def _measure_pattern(job, count, me):
    def seconds(count):
        began = time.perf_counter()
        job(count)
        return time.perf_counter() - began

    with collector("frozen"):  # or the one full collection would hide the rest
        return [
            *paired({n: functools.partial(seconds, n) for n in (count // 10, count)}, 3).values()
        ]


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
    for name, (job, count) in PATTERNS.items():
        few, many = run_ranks(functools.partial(_measure_pattern, job, count), 1, timeout=600)[0]
        yield (
            f"{count:,} {name} take {many:.2f} s, {many / few:.1f} times as long as a tenth of "
            "them (target: at most 12)",
            many / few <= 12,
        )
