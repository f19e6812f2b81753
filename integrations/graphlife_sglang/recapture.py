"""Replaces the decode graphs of a running engine, which goes on serving if that fails."""

import gc
from typing import Any

from graphlife import CaptureSession, current_session
from graphlife.engine import Hook
from graphlife_sglang import releases
from graphlife_sglang.capture import transaction
from graphlife_sglang.rank import Rank, logger, once_started

_Memento = dict[int, tuple[Any, Any]]
"""Dictionaries and lists by their ``id``, each with a copy of it."""


@once_started
def _recapture(here: Rank, original: Hook, model_runner: Any) -> None:
    if current_session() is not None:
        original(model_runner)
        return
    engine, group = here.engine, here.stage.cpu_group
    old = model_runner.decode_cuda_graph_runner
    if model_runner.is_draft_worker and old in (None, model_runner.eager_runner):
        return  # its worker has captured its graphs in another way, and 0.5.17 would raise
    owner = None if old is None else here.owners.get(old)
    here.stream = getattr(old, "stream", here.stream)
    can_keep = _has_room(model_runner) and engine.vouches_for(owner)
    is_kept = engine.is_unanimous("keeping the old graphs", group, can_keep)
    memento = _remember(model_runner, old) if is_kept else {}
    if owner is not None:
        model_runner.decode_cuda_graph_runner = None  # so that SGLang finds nothing to free
    if not is_kept:
        _release(owner)

    if not _succeeds(here, original, model_runner):
        releases.serve_with(model_runner, None)
        _restore(memento)
        _collect_garbage()
        if engine.recover(group, owner):
            releases.serve_with(model_runner, old)
            return
    _release(owner)


@once_started
def _graph_capture(
    here: Rank, original: Hook, group: Any, graph_capture_context: Any = None, stream: Any = None
) -> Any:
    """torch keeps a pool's free blocks, and cuBLAS's scratch, for each stream that it has seen."""
    return original(group, graph_capture_context, here.stream if stream is None else stream)


def _release(owner: CaptureSession | None) -> None:
    if owner is not None:
        with releases.pool_not_lent():
            owner.close()


def _collect_garbage() -> None:
    """The half-built runner is a cycle, which SGLang may have frozen with the rest of the heap."""
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    gc.collect()
    if was_frozen:
        gc.freeze()


def _succeeds(here: Rank, original: Hook, model_runner: Any) -> bool:
    try:
        with transaction(here, "recapture"):
            original(model_runner)
    except Exception:  # noqa: BLE001 - the vote that follows raises if a rank cannot go on
        logger.exception("graphlife has rolled the recapture back")
        return False
    return True


def _has_room(model_runner: Any) -> bool:
    """For as much again as SGLang measured for the old graphs."""
    taken = sum(model_runner.graph_memory_usage.get(phase, 0) for phase in releases.DECODE_PHASES)
    free = releases.SEAMS["free_memory"].find()(model_runner.device, model_runner.gpu_id)
    return bool(free >= taken)


def _remember(model_runner: Any, old: Any) -> _Memento:
    """A new runner gives the backends new buffers to fill, which the old graphs do not read."""
    backend = releases.module("layers.attention.base_attn_backend").AttentionBackend
    lora = getattr(getattr(model_runner, "lora_manager", None), "lora_backend", None)
    memento: _Memento = {}
    pending = [found for name, found in vars(model_runner).items() if "attn_backend" in name]
    pending += old.attn_backend, getattr(lora, "__dict__", None)
    while pending:
        if isinstance(found := pending.pop(), backend):
            found = vars(found)
        if isinstance(found, dict | list) and id(found) not in memento:
            memento[id(found)] = found, found.copy()
            pending += found.values() if isinstance(found, dict) else found
    return memento


def _restore(memento: _Memento) -> None:
    """It empties ``memento``, whose references would hide from the audit what is still amiss."""
    while memento:
        _, (container, contents) = memento.popitem()
        container.clear()
        (container.update if isinstance(container, dict) else container.extend)(contents)


HOOKS = {"recapture": _recapture, "graph_capture": _graph_capture}
