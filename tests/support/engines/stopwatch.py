"""Times a server's capture from within its rank, in the same way with and without graphlife.

It talks to the benchmark through these files in the server's folder.
"""

import contextlib
import cProfile
import functools
import json
import os
import sys
import time
from pathlib import Path

import torch

WAITING, GO, TIMES = "waiting", "go", "times.json"
PROFILE = "STOPWATCH_PROFILE"
"""The variable that names a file for a profile of the capture."""

_PATIENCE = 1800
_beginnings = []


def wait_for_turn():
    """Call it before CUDA starts, so that a server which waits takes none of the GPU."""
    Path(WAITING).touch()
    deadline = time.monotonic() + _PATIENCE
    while not Path(GO).exists():
        if time.monotonic() > deadline:
            raise TimeoutError("the benchmark never gave this server its turn")
        time.sleep(0.05)


def attach(subject, name):
    """Times a method. The wrapper is on the instance, and so outside graphlife's on the class."""
    engine, begin = type(subject).__module__.partition(".")[0], torch.cuda.CUDAGraph.capture_begin

    @functools.wraps(begin)
    def capture_begin(*args, **kwargs):
        _beginnings.append((_caller_in(engine), time.perf_counter()))
        return begin(*args, **kwargs)

    def timed(*args, **kwargs):
        capture = functools.partial(getattr(type(subject), name), subject, *args, **kwargs)
        if kwargs.get("profile_only"):  # vLLM may try a few graphs, to estimate their memory
            return capture()
        _beginnings.clear()
        profile = os.environ.get(PROFILE)
        with cProfile.Profile() if profile else contextlib.nullcontext() as profiler:
            began = time.perf_counter()
            result = capture()
            ended = time.perf_counter()
        if profile:
            profiler.dump_stats(profile)
        graphs = [(kind, moment - began) for kind, moment in _beginnings]
        Path(TIMES).write_text(json.dumps({"seconds": ended - began, "graphs": graphs}))
        return result

    torch.cuda.CUDAGraph.capture_begin = capture_begin
    setattr(subject, name, timed)


def _caller_in(package):
    """Each kind of graph is begun by a module of its own."""
    frame = sys._getframe()
    while (module := frame.f_globals.get("__name__", "")).partition(".")[0] != package:
        frame = frame.f_back
    return module.rpartition(".")[2]
