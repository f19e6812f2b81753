"""A decode step of a real server on two ranks: with our kernels, the engine's own, and NCCL.

The model has 8B's shape and dummy weights. The server tests check the tokens.
"""

import contextlib
import fcntl
import functools
import importlib.util
import re
import tempfile
import time
from pathlib import Path

from benchmarks.engine_cost import DUMMY, ENGINES, LLAMA_8B, LOCK, write_config
from benchmarks.timing import paired
from tests.support.engines import vllm_launch
from tests.support.mps import shared_gpu

RANKS, BATCHES, ROUNDS = 2, (1, 8, 32), 7
PROMPT, FEW_TOKENS, STEPS = 16, 8, 64
OURS, CUSTOM, NCCL = "graphlife", "custom", "NCCL"
OPTIONS = {
    "vllm": {
        "tensor_parallel_size": RANKS,
        "compilation_config": {
            "cudagraph_capture_sizes": [*BATCHES],
            "pass_config": {"fuse_allreduce_rms": False},  # FlashInfer would take every way's calls
        },
    },
    "sglang": {
        "tp_size": RANKS,
        "cuda_graph_bs_decode": [*BATCHES],
        "disable_prefill_cuda_graph": True,
    },
}
FEW_LOGITS = {"vocab_size": 1024}
"""On one GPU, NCCL gathers the logits through sockets, whose noise would hide the all-reduces."""
CALIBRATION = "calibration.json"
NO_CUSTOM = r"(?i)custom all.?reduce (?:is disabled|failed).*"


def latency(name):
    if not importlib.util.find_spec(name):
        yield f"{name}: it is not installed", None
        return
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        mps = stack.enter_context(shared_gpu(RANKS))
        servers = {}
        for ways in ([OURS], [CUSTOM, NCCL]):  # ours boots alone, since it tunes itself
            for way in ways:
                servers[way] = stack.enter_context(_start(name, way, root / way, mps))
            for way in ways:
                servers[way].wait_until_healthy()
        if not (root / OURS / CALIBRATION).exists():
            raise RuntimeError(f"our kernels were not tuned:\n{servers[OURS].output[-6000:]}")
        for pattern in (r"all-reduce \(.*?\)", r"its kernels took [1-9].*"):
            if not (said := re.search(pattern, servers[OURS].output)):
                raise RuntimeError(f"our kernels are off:\n{servers[OURS].output[-6000:]}")
            yield f"{name}: {said[0]}", None
        if refusal := re.search(NO_CUSTOM, servers[CUSTOM].output):
            yield f"{name}: {refusal[0]}", None
            del servers[CUSTOM]

        fcntl.flock(stack.enter_context(LOCK.open("a")), fcntl.LOCK_EX)
        where = f"{RANKS} ranks, {'sharing a GPU' if mps else 'a GPU each'}"
        for batch in BATCHES:
            steps = {way: functools.partial(_step, each, batch) for way, each in servers.items()}
            seconds = paired(steps, ROUNDS)
            times = ", ".join(f"{way} {1e3 * each:.3f} ms" for way, each in seconds.items())
            is_fastest = min(seconds, key=seconds.get) == OURS
            yield f"{name}, {where}, batch {batch}: {times} (target: the fastest)", is_fastest


def _start(name, way, folder, mps):
    engine = ENGINES[name]
    write_config(folder, LLAMA_8B | (FEW_LOGITS if mps else {}))
    options = {engine.model_flag: "target", **DUMMY, **engine.options, **engine.small}
    options |= OPTIONS[name] | {"disable_custom_all_reduce": way == NCCL or None}
    env = {"GRAPHLIFE": str(int(way == OURS)), "GRAPHLIFE_ALL_REDUCE": "1"}
    env["VLLM_ALLREDUCE_USE_FLASHINFER"] = "0"
    env["GRAPHLIFE_CALIBRATION"] = str(folder / CALIBRATION)
    if mps:
        env |= vllm_launch.granting_peer_access(folder, RANKS)
    return engine.server(folder, options, mps | env, ranks=RANKS)


def _step(server, batch):
    """The difference of two lengths leaves out the prefill and the request's own time."""

    def seconds(tokens):
        began = time.perf_counter()
        server.generate([[n + 1] * PROMPT for n in range(batch)], tokens)
        return time.perf_counter() - began

    return (seconds(FEW_TOKENS + STEPS) - seconds(FEW_TOKENS)) / STEPS
