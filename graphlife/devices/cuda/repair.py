"""Gets a ``torch.cuda.CUDAGraph`` out of the states in which torch gives up on it."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from graphlife import _torch_compat
from graphlife.core import events
from graphlife.core.errors import DeviceLost, summarize
from graphlife.devices.cuda.allocator import Pool
from graphlife.devices.cuda.driver import DriverError, call, context, cu

_replacements: dict[Pool, Any] = {}


def begin_capture(begin: Callable[[Any], None], pool: Pool | None) -> Pool | None:
    """Call ``begin(pool)``, also for a pool whose graphs have all been discarded.

    If a tensor outlives a pool's last graph (an output, or cuBLAS's scratch), torch neither frees
    the pool nor lets anyone capture into it again. A fresh pool then stands in for it from now on.
    Returns the one that is used.
    """
    if pool is not None:
        # Free the pinned-host pool with the same id; otherwise capture_begin rejects the id.
        _torch_compat.empty_host_cache()
    elif _torch_compat.FAILED_END_LEAKS_POOL:
        pool = torch.cuda.graph_pool_handle()  # torch would not tell which one to release
    try:
        try:
            begin(_replacements.get(pool, pool) if pool else None)
        except RuntimeError as error:
            if pool is None or "use_count > 0" not in str(error):
                raise
            _replacements[pool] = torch.cuda.graph_pool_handle()
            events.info("pool.replaced", pool=pool, successor=_replacements[pool])
            begin(_replacements[pool])
    except RuntimeError:
        if _torch_compat.HAS_GLOBAL_GENERATOR_MODE and not torch.cuda.is_current_stream_capturing():
            _release_generator()
        raise
    return _replacements.get(pool, pool) if pool else None


def abandon_capture(
    graph: torch.cuda.CUDAGraph,
    end: Callable[[], None],
    stream: torch.cuda.Stream,
    pool: Pool | None,
    is_end_tried: bool,
) -> None:
    """Throw away a capture that is running, invalidated, or that ``end`` has failed to finish.

    ``capture_end`` raises before it cleans up, which leaves the generator in capture mode and the
    pool recording. So the broken capture is ended behind torch's back, and torch is given an empty
    one to end instead. From 2.14, ``reset()`` cleans up after an end that has failed.
    """
    index, handle = stream.device_index, stream.cuda_stream
    try:
        with torch.cuda.stream(stream), context(index):
            _drop_capture(handle)
            if not has_ended(graph) and not (
                is_end_tried and _torch_compat.RESET_FREES_FAILED_CAPTURE
            ):
                relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
                call(cu.cuStreamBeginCapture, handle, relaxed)
                try:
                    _quietly(end)
                except RuntimeError as error:  # the first end has got half-way
                    events.info("capture.repair_refused", error=summarize(error))
                    _drop_capture(handle)
                    if _torch_compat.FAILED_END_LEAKS_POOL and pool and not has_ended(graph):
                        _torch_compat.release_pool(index, pool)
            graph.reset()
    except DriverError as error:
        raise lost(index, error.args[0]) from error


def lost(index: int, evidence: str) -> DeviceLost:
    return DeviceLost(
        f"the CUDA context on cuda:{index} is beyond repair ({evidence}). "
        "Restart this process; CUDA_LAUNCH_BLOCKING=1 helps to find the kernel at fault."
    )


def _drop_capture(stream: int) -> None:
    idle = cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
    if call(cu.cuStreamIsCapturing, stream) != idle:
        status, graph = cu.cuStreamEndCapture(stream)  # a broken capture ends too, with its error
        if status == cu.CUresult.CUDA_SUCCESS:
            call(cu.cuGraphDestroy, graph)


def has_ended(graph: torch.cuda.CUDAGraph) -> bool:
    """Return whether ``graph`` holds a finished capture, even one that failed to instantiate."""
    try:
        graph.pool()
    except RuntimeError:
        return False
    return True


def _release_generator() -> None:
    """Capture nothing, to end the generator's capture mode after a failed ``capture_begin``."""
    with torch.cuda.stream(torch.cuda.Stream()):
        graph = _torch_compat.unpatched_graph()
        graph.capture_begin(pool=None, capture_error_mode="relaxed")
        _quietly(graph.capture_end)


def _quietly(end: Callable[[], None]) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="The CUDA Graph is empty")
        end()
