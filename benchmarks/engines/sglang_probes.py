"""What a test can have each scheduler do, by ``collective_rpc``."""

import collections
import contextlib
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from sglang_dcp import compare_dcp
from sglang_timed import time_captures
from watching import epochs

import graphlife
from graphlife.testing import inject

_replays = collections.Counter()


def _model_runner(scheduler):
    return scheduler.tp_worker.model_runner


def look(scheduler, step):
    from graphlife_sglang.rank import current

    boots = current.engine._boots
    seen = {
        "resources": [[r.owner, r.kind, r.name] for r in graphlife.live_resources()],
        "findings": [finding.message for boot in boots for finding in boot.verify()],
        "states": sorted({boot.state for boot in boots}),
        "epochs": epochs(current.engine),
        "replays": _replays,
        "memory": [0, 0],
    }
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        seen["memory"] = [torch.cuda.memory_allocated(), torch.cuda.memory_reserved()]
    Path(f"seen-{step}-{dist.get_rank()}.json").write_text(json.dumps(seen))
    _replays.clear()


def recapture(scheduler, fault=None, skip=0):
    """By the callable that a weight update uses. The last rank gets the fault."""
    last = dist.get_world_size() - 1
    with inject(fault, rank=last, skip=skip) if fault else contextlib.nullcontext():
        _model_runner(scheduler).weight_updater.recapture_cuda_graph()


def run_short_of_memory(scheduler):
    if dist.get_rank() == 0:
        _model_runner(scheduler).graph_memory_usage["decode"] = 1e6


def move_a_weight(scheduler):
    """As an update does that quantizes again."""
    if dist.get_rank() == 0:
        norm = _model_runner(scheduler).model.model.norm
        norm.weight = torch.nn.Parameter(norm.weight.detach().clone(), requires_grad=False)


_ALL = look, recapture, run_short_of_memory, move_a_weight, compare_dcp, time_captures
PROBES = {probe.__name__: probe for probe in _ALL}


def attach():
    from sglang.srt.managers.io_struct import RpcReqOutput
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_executor.runner_backend.full_cuda_graph_backend import (
        FullCudaGraphBackend,
    )

    from graphlife_sglang import rank

    replay = FullCudaGraphBackend.replay

    def handle_rpc_request(scheduler, request):
        PROBES[request.method](scheduler, **request.parameters or {})
        dist.barrier(scheduler.tp_cpu_group)
        return RpcReqOutput(success=True, message="")

    def counted(backend, *args, **kwargs):
        owners = (o for runner, o in rank.current.owners.items() if runner.backend is backend)
        _replays[next(owners)._owner.name] += 1
        return replay(backend, *args, **kwargs)

    Scheduler.handle_rpc_request = handle_rpc_request
    if os.environ["GRAPHLIFE"]:
        FullCudaGraphBackend.replay = counted
