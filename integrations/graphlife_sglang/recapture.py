"""Replaces the decode graphs of a running engine, which goes on serving if that fails."""

import contextlib
from typing import Any

from graphlife import CaptureSession, current_session
from graphlife.engine.hook_points import Function
from graphlife.engine.recapture import collecting_garbage
from graphlife.engine.votes import graphs_are_valid
from graphlife_sglang.capture import transaction
from graphlife_sglang.rank import SchedulerState, for_scheduler, logger, srt

_DECODE_PHASES = ("decode", "target_verify", "draft_decode")
"""The keys under which a model runner notes the memory of its decode graphs."""

_Saved = dict[int, tuple[Any, Any]]
"""Dictionaries and lists by their ``id``, each with a copy of it."""


@for_scheduler
def recapture(state: SchedulerState, original: Function, model_runner: Any) -> None:
    if current_session() is not None:
        original(model_runner)
        return
    group, old = state.tp_group.cpu_group, model_runner.decode_cuda_graph_runner
    if model_runner.is_draft_worker and old in (None, model_runner.eager_runner):
        return  # its worker has captured its graphs in another way, and 0.5.17 would raise
    session = None if old is None else state.sessions.get(old)
    state.stream = getattr(old, "stream", state.stream)
    can_keep = _has_room(model_runner) and graphs_are_valid(session)
    is_kept = state.votes.is_unanimous("keeping the old graphs", group, can_keep)
    saved = _save_backends(model_runner, old) if is_kept else {}
    if session is not None:
        model_runner.decode_cuda_graph_runner = None  # so that SGLang finds nothing to free
    if not is_kept:
        _release(session)

    if not _try_capture(state, original, model_runner):
        with collecting_garbage():
            serve_with(model_runner, None)
            _restore(saved)
        if state.votes.recover(group, session):
            serve_with(model_runner, old)
            return
    _release(session)


@for_scheduler
def graph_capture(
    state: SchedulerState,
    original: Function,
    group: Any,
    graph_capture_context: Any = None,
    stream: Any = None,
) -> Any:
    """Reuse the old stream, since torch keeps free blocks and cuBLAS's workspace for each one."""
    return original(group, graph_capture_context, state.stream if stream is None else stream)


def _release(session: CaptureSession | None) -> None:
    if session is not None:
        with reclaiming_the_pool():
            session.close()


def reclaiming_the_pool() -> contextlib.AbstractContextManager[None]:
    """Eager code may have borrowed the graph pool's free space, which ends with its graphs."""
    pool = srt("model_executor.runner_utils.pool")
    return getattr(pool, "graph_pool_capture_scope", contextlib.nullcontext)()


def serve_with(model_runner: Any, runner: Any) -> None:
    """Run decode batches with ``runner``, or eagerly if it is None."""
    model_runner.decode_cuda_graph_runner = runner
    if hasattr(model_runner, "decode_cuda_graph_captured"):
        model_runner.decode_cuda_graph_captured = runner is not None
        model_runner.decode_cuda_graph_capture_bs = list(getattr(runner, "capture_bs", ()))


def _try_capture(state: SchedulerState, original: Function, model_runner: Any) -> bool:
    try:
        with transaction(state, "recapture"):
            original(model_runner)
    except Exception:  # noqa: BLE001 - the vote that follows raises if a rank cannot go on
        logger.exception("graphlife has rolled the recapture back")
        return False
    return True


def _has_room(model_runner: Any) -> bool:
    """Return whether as much memory is free as SGLang measured for the old graphs."""
    taken = sum(model_runner.graph_memory_usage.get(phase, 0) for phase in _DECODE_PHASES)
    free = srt("utils").get_available_gpu_memory(model_runner.device, model_runner.gpu_id)
    return bool(free >= taken)


def _save_backends(model_runner: Any, old: Any) -> _Saved:
    """Copy the backends' state: a new runner gives them buffers that old graphs do not read."""
    backend = srt("layers.attention.base_attn_backend").AttentionBackend
    lora = getattr(getattr(model_runner, "lora_manager", None), "lora_backend", None)
    saved: _Saved = {}
    pending = [found for name, found in vars(model_runner).items() if "attn_backend" in name]
    pending += old.attn_backend, getattr(lora, "__dict__", None)
    while pending:
        if isinstance(found := pending.pop(), backend):
            found = vars(found)
        if isinstance(found, dict | list) and id(found) not in saved:
            saved[id(found)] = found, found.copy()
            pending += found.values() if isinstance(found, dict) else found
    return saved


def _restore(saved: _Saved) -> None:
    """Restore and empty ``saved``, whose references would hide lost buffers from the audit."""
    while saved:
        _, (container, contents) = saved.popitem()
        container.clear()
        (container.update if isinstance(container, dict) else container.extend)(contents)
