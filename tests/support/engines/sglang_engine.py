"""An SGLang engine that boots, takes the steps of a plan, and writes the tokens that it gave."""

import contextlib
import functools
import importlib.util
import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import torch

from graphlife.testing import inject
from tests.support.engines import sglang_cpu, sglang_probes

IS_CPU = not torch.cuda.device_count()
OPTIONS, PLAN = json.loads(sys.argv[1])

if IS_CPU:  # here, since each of SGLang's processes imports this file
    sglang_cpu.make_importable()


def run_scheduler(server_args, ports, gpu_id, tp_rank, *more, **named):
    from sglang.srt.managers.scheduler import run_scheduler_process

    if IS_CPU:
        (sglang_cpu.give_dcp if "dcp_size" in OPTIONS else sglang_cpu.give_graphs)()
        if "cuda_graph_bs_prefill" in OPTIONS:
            sglang_cpu.give_prefill_graphs()
        if "speculative_algorithm" in OPTIONS:
            sglang_cpu.give_speculation()
    elif torch.cuda.device_count() < OPTIONS["tp_size"]:  # NCCL then needs them to seem apart
        gpu_id, os.environ["NCCL_HOSTID"] = 0, f"rank-{tp_rank}"
    os.environ["RANK"] = str(tp_rank)
    Path(f"inherited-{tp_rank}.txt").write_text(os.environ.get("NCCL_GRAPH_REGISTER", ""))
    sglang_probes.attach()
    fault = PLAN.get("fault")
    with inject("capture.end", rank=1, skip=fault) if fault else contextlib.nullcontext():
        run_scheduler_process(server_args, ports, gpu_id, tp_rank, *more, **named)


def take(engine, number, verb, arguments):
    if verb in ("generate", "one by one"):
        greedy = {"temperature": 0, "max_new_tokens": PLAN["tokens"], "ignore_eos": True}
        generate = functools.partial(engine.generate, sampling_params=greedy | arguments)
        batches = [PLAN["prompts"]] if verb == "generate" else [[one] for one in PLAN["prompts"]]
        done = [one for batch in batches for one in generate(input_ids=batch)]
        Path(f"tokens-{number}.json").write_text(json.dumps([one["output_ids"] for one in done]))
    elif verb == "ask":
        for name in arguments["files"]:
            Path(name).touch()
    elif verb == "update":
        is_done, message, _ = engine.update_weights_from_disk(**arguments)
        if not is_done:
            raise RuntimeError(message)
    elif verb in ("release", "resume"):
        time.sleep(1 if verb == "release" else 0)  # it must not meet a batch that is in flight
        getattr(engine, f"{verb}_memory_occupation")(**arguments)
    elif verb == "scrape":
        time.sleep(arguments["seconds"])
        Path("metrics.txt").write_text(scrape())
    elif verb == "strike":
        strike(engine, getattr(signal, arguments["name"]))
    elif verb != "idle":
        engine.collective_rpc(verb, **arguments)
    engine.collective_rpc("look", step=number)


def scrape():
    """By the route of SGLang's HTTP server."""
    from fastapi import FastAPI
    from fastapi.testclient import TestClient

    homes = "sglang.srt.entrypoints.server_utils", "sglang.srt.utils"  # before 1.0, the second
    home = importlib.import_module(next(filter(importlib.util.find_spec, homes)))
    home.add_prometheus_middleware(app := FastAPI())
    return TestClient(app).get("/metrics").text


def strike(engine, number):
    """Signals the second scheduler, and ends the engine once the monitor has spoken."""
    from tests.support.monitoring import await_event

    os.kill(engine.get_all_child_pids()[1], number)
    await_event(Path(), "stall.found")
    sys.exit()


def stop_gracefully(engine):
    """As the server does on SIGTERM. ``Engine.shutdown()`` only kills."""
    from sglang.srt.managers.io_struct import ShutdownReq

    engine.tokenizer_manager._subprocess_watchdog.stop()
    engine.tokenizer_manager._dispatch_to_scheduler(ShutdownReq())
    for child in multiprocessing.active_children():
        if child.pid in engine.get_all_child_pids()[: OPTIONS["tp_size"]]:
            child.join(30)
            if child.exitcode != 0:
                raise RuntimeError(f"a scheduler's exit status is {child.exitcode}")


def main():
    from sglang.srt.entrypoints.engine import Engine

    Engine.run_scheduler_process_func = staticmethod(run_scheduler)
    with Engine(**OPTIONS) as engine:
        for number, (verb, arguments) in enumerate(PLAN["steps"]):
            take(engine, number, verb, arguments)
        stop_gracefully(engine)


if __name__ == "__main__":
    main()
