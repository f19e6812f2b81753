"""Has a graph runner capture one size at a time, and refuse the batches of a size with no graph."""

import bisect
import contextlib
import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from graphlife.engine.by_size import Owner, Size, activation_bytes, without_collections
from graphlife.engine.features import first_reason
from graphlife_sglang import coverage
from graphlife_sglang.rank import SchedulerState, srt
from graphlife_sglang.slots import forget_slots

_PREFILL = "PrefillCudaGraphRunner"
_RUNNERS = (
    *(_PREFILL, "DecodeCudaGraphRunner"),
    *("EAGLEDraftCudaGraphRunner", "EAGLEDraftExtendCudaGraphRunner"),
)
_MODES = {"FullCudaGraphBackend": "full", "BreakableCudaGraphBackend": "breakable"}


def enable(state: SchedulerState, model_runner: Any) -> None:
    """Every reason comes from the options or the model's classes, so all ranks agree."""
    if state.by_size.policy:
        state.by_size.enable(_obstacle(state.option), _late_obstacle(state.option, model_runner))


def _obstacle(option: Callable[[str], Any]) -> str | None:
    sizes = (option(name) or 1 for name in ("pp_size", "attn_dp_size", "attn_cp_size"))
    obstacles = {
        "other ranks expect the same padding": max(sizes) > 1 or option("enable_dp_attention"),
        "multiplexing runs prefill and decode at once": option("enable_pdmux"),
        "adaptive speculation swaps its runners": option("speculative_adaptive"),
        "graphs come from disk": option("cuda_graph_persistence"),
        "graph dedup needs all sizes at once": _is_set("SGLANG_ENABLE_CUDA_GRAPH_DEDUP"),
        "graphlife does not know how this algorithm picks its graphs": (
            option("dllm_algorithm") or option("speculative_algorithm") not in coverage.SPECULATION
        ),
    }
    return first_reason(obstacles)


def _late_obstacle(option: Callable[[str], Any], model_runner: Any) -> str | None:
    obstacles = {
        "torch.compile would delay a step by minutes": option("enable_torch_compile"),
        "without padding, SGLang asks only for graphs that exist": option(
            "disable_cuda_graph_padding"
        ),
        "other threads move the KV cache": option("disaggregation_mode") not in (None, "null"),
        "the KV cache would take the graphs' room": _is_set("SGLANG_ENABLE_POST_CAPTURE_KV_SIZING"),
        "eager steps borrow the graphs' pool": _is_set("SGLANG_ENABLE_GRAPH_POOL_BORROW"),
    }
    if reason := coverage.obstacle(option, model_runner):
        return f"no extra step is safe here ({reason})"
    return first_reason(obstacles)


def _is_set(variable: str) -> bool:
    found = getattr(srt("environ").envs, variable, None)
    return found is not None and bool(found.get())


def capture(state: SchedulerState, runner: Any, run: Callable[[Any], Any]) -> None:
    """Take the place of ``run(runner)``, the runner's own ``capture()``, in its session."""
    by_size, model_runner, kind = state.by_size, runner.model_runner, type(runner).__name__
    mode = _MODES.get(type(runner.backend).__name__)
    if kind not in _RUNNERS or mode is None or getattr(model_runner, "capture_tail_hooks", None):
        by_size.leave_out(f"not the graphs of {kind}")
        run(runner)
        return
    is_late = by_size.policy.is_lazy
    if is_late and (reason := _why_not_late(model_runner)):
        by_size.leave_out(reason)
        is_late = False
    if not (is_late or by_size.policy.skips):
        run(runner)
        return

    if is_late and state.option("speculative_algorithm"):
        # The draft's graphs come first now, and would overwrite results that are in their pool.
        state.late_pool = state.late_pool or runner.device_module.graph_pool_handle()
        runner.backend._pool = state.late_pool
    with without_collections():
        _capture_only(runner, [], run)  # which warms SGLang's kernels up, and tunes them
    state.stream = runner.stream
    hidden, width = model_runner.model_config.hidden_size, getattr(runner, "captured_req_width", 1)
    headroom = _headroom(state.option, model_runner)
    sizes = {
        size: Size(f"{mode}/{size}", headroom + activation_bytes(size * width, hidden))
        for size in reversed(_sizes_of(runner))
    }
    job = functools.partial(_capture_size, state, weakref.ref(runner), run)
    owner = by_size.own(sizes, job, functools.partial(_capture_late, job) if is_late else None)
    runner.can_run_graph = functools.partial(_has_graph, runner, owner)


def share_output(state: SchedulerState, backend: Any, output: Any) -> None:
    """Give a breakable backend one output buffer for all sizes, as a capture of them all has.

    SGLang would make another for each call of ``capture()``. Call it after a warm-up.
    """
    if state.by_size_rows and getattr(backend, "_shared_output_buffer", True) is None:
        if backend not in state.outputs:
            state.outputs[backend] = backend._alloc_full_buffer(output, state.by_size_rows)
        backend._shared_output_buffer = state.outputs[backend]


def _headroom(option: Callable[[str], Any], model_runner: Any) -> int:
    """Estimate the memory of the largest eager prefill, and of sampling for every request."""
    config, chunk = model_runner.model_config, option("chunked_prefill_size") or 0
    tokens = chunk if chunk > 0 else option("max_prefill_tokens")
    logits = min(tokens, model_runner.req_to_token_pool.size) * config.vocab_size * 4
    return int(activation_bytes(tokens, config.hidden_size) + logits)


def _why_not_late(model_runner: Any) -> str | None:
    if model_runner.is_draft_worker:
        return "the draft's graphs at boot"
    reason = coverage.cache_obstacle(model_runner)
    return reason and f"at boot, since {reason}"


def _field(runner: Any) -> str:
    return "capture_num_tokens" if type(runner).__name__ == _PREFILL else "capture_bs"


def _sizes_of(runner: Any) -> list[int]:
    sizes: list[int] = getattr(runner, _field(runner))
    return sizes


def _capture_only(runner: Any, sizes: list[int], run: Callable[[Any], Any]) -> None:
    everything = getattr(runner, field := _field(runner))
    setattr(runner, field, sizes)
    try:
        run(runner)
    finally:
        setattr(runner, field, everything)


def _capture_size(
    state: SchedulerState,
    reference: Callable[[], Any],
    run: Callable[[Any], Any],
    size: int,
    undo: ExitStack,
) -> None:
    runner = reference()
    undo.callback(_forget, state, runner.backend, size)
    is_prefill = type(runner).__name__ == _PREFILL
    state.by_size_rows = max(_sizes_of(runner)) if is_prefill else 0
    mode = srt("model_executor.runner_utils.capture_mode")
    # The constructor of every runner but that has switched this on around its capture.
    is_on = is_prefill or mode.get_is_capture_mode()
    try:
        with contextlib.nullcontext() if is_on else mode.model_capture_mode():
            _capture_only(runner, [size], run)
    finally:
        state.by_size_rows = 0


def _capture_late(job: Callable[[int, ExitStack], None], size: int, undo: ExitStack) -> None:
    forget_slots()
    job(size, undo)


def _forget(state: SchedulerState, backend: Any, size: int) -> None:
    for name in ("_graphs", "_outputs", "_capture_inputs"):
        by_shape = getattr(backend, name, {})
        for key in [key for key in by_shape if key.size == size]:
            del by_shape[key]
    if not backend._graphs and state.outputs.pop(backend, None) is not None:
        backend._shared_output_buffer = None


def _has_graph(runner: Any, owner: Owner, forward_batch: Any) -> bool:
    if not type(runner).can_run_graph(runner, forward_batch):
        return False
    sizes, is_prefill = _sizes_of(runner), type(runner).__name__ == _PREFILL
    size = len(forward_batch.input_ids) if is_prefill else forward_batch.batch_size
    return not owner.lacks(sizes[bisect.bisect_left(sizes, size)])
