"""What a test can have each scheduler do, by ``collective_rpc``."""

import collections
import contextlib
import itertools
import json
import logging
import os
import pkgutil
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

import graphlife
from graphlife.testing import inject
from tests.support.engines import disturbances
from tests.support.engines.sglang_dcp import compare_dcp
from tests.support.engines.watching import epochs

_replays = collections.Counter()
_faults = contextlib.ExitStack()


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
        "memory": disturbances.memory(),
    }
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


def fail_the_next_capture(scheduler):
    """On the last rank."""
    _faults.enter_context(inject("capture.end", rank=dist.get_world_size() - 1))


def update_in_flight(scheduler, path):
    """Between two batches, as a pause that keeps its requests allows."""
    from sglang.srt.managers.io_struct import UpdateWeightFromDiskReqInput

    def run_batch(*args):
        if next(batches) == 4:
            del scheduler.run_batch
            request = UpdateWeightFromDiskReqInput(
                model_path=path, load_format="auto", flush_cache=False
            )
            assert scheduler.weight_updater.update_weights_from_disk(request).success
            _replays.clear()
        return type(scheduler).run_batch(scheduler, *args)

    batches, scheduler.run_batch = itertools.count(), run_batch


def freeze_the_metadata(scheduler, mode, size=None):
    """Keep the live lengths from rank 0's graphs of that forward mode and batch size.

    On the CPU, the other rank's attention heads are only padding.
    """
    backend = _model_runner(scheduler).attn_backend
    prepare = backend.init_forward_metadata_out_graph

    def with_frozen_lengths(batch, *args, **kwargs):
        if batch.forward_mode.name == mode and size in (None, batch.batch_size):
            batch.seq_lens = torch.ones_like(batch.seq_lens)
        return prepare(batch, *args, **kwargs)

    if dist.get_rank() == 0:
        backend.init_forward_metadata_out_graph = with_frozen_lengths


def guard_live_state(scheduler):
    """Have each late capture fail the engine if it changes a request's cache or the generator."""
    from graphlife.engine.by_size import BySize

    runner, before_step = _model_runner(scheduler), BySize.before_step

    def state():
        pool, padding = runner.token_to_kv_pool, runner.page_size
        caches = [cache[padding:].nan_to_num() for cache in (*pool.k_buffer, *pool.v_buffer)]
        return [*caches, runner.req_to_token_pool.req_to_token.clone(), torch.get_rng_state()]

    def guarded(by_size):
        before = state()
        before_step(by_size)
        assert all(map(torch.equal, before, state()))
        _replays["guarded"] += 1

    BySize.before_step = guarded


def fault_in_the_next_wait(scheduler):
    """As on a GPU, the wait for a result raises, and the process aborts as SGLang handles it."""
    from tests.support.monitoring import wild_read

    read, offset = wild_read(torch.device(scheduler.device))

    def wait(*args, **kwargs):
        offset.fill_(1 << 40)
        read()
        raise RuntimeError("an illegal memory access was encountered")

    def abort_at_the_exception(record):
        return "Scheduler hit an exception" not in record.getMessage() or os._exit(134)

    scheduler.process_batch_result = wait
    for handler in logging.getLogger().handlers:
        handler.addFilter(abort_at_the_exception)


_FAULTS = spoil_the_next_forward, run_short_of_memory, move_a_weight, fault_in_the_next_wait
_FAULTS += fail_the_next_capture, update_in_flight, freeze_the_metadata, guard_live_state
PROBES = {probe.__name__: probe for probe in (look, recapture, compare_dcp, *_FAULTS)}


def _counted(replay):
    def counted(backend, *args, **kwargs):
        from graphlife_sglang.rank import current

        owners = (o for runner, o in current.sessions.items() if runner.backend is backend)
        _replays[next(owners)._scope.name] += 1
        return replay(backend, *args, **kwargs)

    return counted


def allow_disturbances():
    """A file ``rebind-<rank>`` makes its next update rebind; ``late-<rank>`` delays a decode."""
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.models.llama import LlamaForCausalLM, LlamaMLP

    load_weights, forward = LlamaForCausalLM.load_weights, ModelRunner.forward

    def rebind_and_load(model, *args, **kwargs):
        if disturbances.is_asked("rebind"):
            Path(f"memory-{dist.get_rank()}.json").write_text(json.dumps(disturbances.memory()))
            disturbances.rebind(model)
        return load_weights(model, *args, **kwargs)

    def late_forward(runner, forward_batch, *args, **kwargs):
        if forward_batch.forward_mode.is_decode():
            disturbances.be_late_if_asked()
        return forward(runner, forward_batch, *args, **kwargs)

    LlamaForCausalLM.load_weights, ModelRunner.forward = rebind_and_load, late_forward
    disturbances.run_short_in(LlamaMLP)
    if Path("derailed").exists():
        disturbances.derail_in(LlamaMLP)
    if Path("impatient").exists():
        disturbances.lose_patience()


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
    allow_disturbances()
    for kind in ("Full", "Breakable"):
        module = f"sglang.srt.model_executor.runner_backend.{kind.lower()}_cuda_graph_backend"
        backend = pkgutil.resolve_name(f"{module}:{kind}CudaGraphBackend")
        backend.replay = _counted(backend.replay)
