"""Captures a scheduler's decode graphs again and again, with and without graphlife in turns."""

import contextlib
import json
import os
import time
import timeit
from pathlib import Path

from graphlife.adapters import Settings
from graphlife.audit import census


@contextlib.contextmanager
def _under_graphlife(model_runner, audit):
    """Yields what opens a transaction. At all other times the hooks only pass calls on."""
    from graphlife_sglang import capture, plugin, rank

    os.environ["GRAPHLIFE_AUDIT"] = audit
    here = rank.start(Settings(), plugin.hook(Settings()), model_runner, has_pausable_pool=False)
    try:
        yield lambda: capture.transaction(here, "boot")
    finally:
        rank.forget(here).close()


def time_captures(scheduler, rounds):
    """In an engine that booted without graphlife. A first round, which warms up, is left out."""
    model_runner = scheduler.tp_worker.model_runner
    make_runner = type(model_runner.decode_cuda_graph_runner)
    ways = {
        "bare": lambda: contextlib.nullcontext(contextlib.nullcontext),
        "audit on": lambda: _under_graphlife(model_runner, "on"),
        "audit off": lambda: _under_graphlife(model_runner, "off"),
    }
    times = {way: [] for way in ways}
    for way in [*ways] * (1 + rounds):
        with ways[way]() as transaction:
            began = time.perf_counter()
            with transaction():
                runner = make_runner(model_runner)
            times[way].append(time.perf_counter() - began)
        runner.backend.cleanup()
    times["search"] = timeit.repeat(lambda: census.scan_all(on_host=False), number=1, repeat=4)
    Path("times.json").write_text(json.dumps({way: each[1:] for way, each in times.items()}))
