"""What a test can have each scheduler do, by ``collective_rpc``."""

import collections
import contextlib
import json
import pkgutil
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

import graphlife
from graphlife.testing import inject
from tests.support.engines.sglang_dcp import compare_dcp
from tests.support.engines.watching import epochs

_replays = collections.Counter()


def _model_runner(scheduler):
    return scheduler.tp_worker.model_runner


def look(scheduler, step):
    from graphlife_sglang.rank import current

    boots = current.boots.sessions
    seen = {
        "resources": [[r.owner, r.kind, r.name] for r in graphlife.live_resources()],
        "findings": [finding.message for boot in boots for finding in boot.verify()],
        "states": sorted({boot.state for boot in boots}),
        "epochs": epochs(current),
        "replays": _replays,
        "stream": id(getattr(_model_runner(scheduler).decode_cuda_graph_runner, "stream", None)),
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


def spoil_the_next_forward(scheduler):
    """On the last rank, once its peers' collectives are on their way."""

    def fail(*_):
        hook.remove()
        raise MemoryError("in a warm-up")

    if dist.get_rank() == dist.get_world_size() - 1:
        hook = _model_runner(scheduler).model.model.layers[1].register_forward_pre_hook(fail)


def run_short_of_memory(scheduler):
    if dist.get_rank() == 0:
        _model_runner(scheduler).graph_memory_usage["decode"] = 1e6


def move_a_weight(scheduler):
    """As an update does that quantizes again."""
    if dist.get_rank() == 0:
        norm = _model_runner(scheduler).model.model.norm
        norm.weight = torch.nn.Parameter(norm.weight.detach().clone(), requires_grad=False)


_FAULTS = spoil_the_next_forward, run_short_of_memory, move_a_weight
PROBES = {probe.__name__: probe for probe in (look, recapture, compare_dcp, *_FAULTS)}


def _counted(replay):
    def counted(backend, *args, **kwargs):
        from graphlife_sglang.rank import current

        owners = (o for runner, o in current.sessions.items() if runner.backend is backend)
        _replays[next(owners)._scope.name] += 1
        return replay(backend, *args, **kwargs)

    return counted


def attach():
    from sglang.srt.managers.io_struct import RpcReqOutput
    from sglang.srt.managers.scheduler import Scheduler

    def handle_rpc_request(scheduler, request):
        try:
            PROBES[request.method](scheduler, **request.parameters or {})
        except Exception:  # noqa: BLE001 - the launcher raises it, and would else wait for ever
            Path(f"raised-{dist.get_rank()}.txt").write_text(text := traceback.format_exc())
            time.sleep(20)  # for the other rank to get as far
            return RpcReqOutput(success=False, message=text)
        dist.barrier(scheduler.tp_cpu_group)
        return RpcReqOutput(success=True, message="")

    Scheduler.handle_rpc_request = handle_rpc_request
    for kind in ("Full", "Breakable"):
        module = f"sglang.srt.model_executor.runner_backend.{kind.lower()}_cuda_graph_backend"
        backend = pkgutil.resolve_name(f"{module}:{kind}CudaGraphBackend")
        backend.replay = _counted(backend.replay)
