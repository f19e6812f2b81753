"""Counts the steps of a scheduler's graph runners, and of its eager runner."""

import bisect
from typing import Any

from graphlife.engine.hook_points import Function, OnEveryStep
from graphlife.engine.serving import Reason
from graphlife_sglang import rank


@OnEveryStep
def count_replay(original: Function) -> Function:
    def execute(runner: Any, forward_batch: Any, *args: Any, **kwargs: Any) -> Any:
        if (state := rank.current) and (captured := state.captured.get(runner.backend)):
            sizes, size = sizes_for(runner, forward_batch)
            padded = sizes[bisect.bisect_left(sizes, size)] if size < sizes[-1] else size
            state.serving.count_replay(*captured, size, padded)
        return original(runner, forward_batch, *args, **kwargs)

    return execute


@OnEveryStep
def count_eager(original: Function) -> Function:
    def execute(eager_runner: Any, forward_batch: Any, *args: Any, **kwargs: Any) -> Any:
        if (state := rank.current) and state.serving.is_counting:
            state.serving.begin_eager(*_why_eager(eager_runner.model_runner, forward_batch))
        return original(eager_runner, forward_batch, *args, **kwargs)

    return execute


@rank.for_scheduler
def event_loop(state: rank.SchedulerState, original: Function, *args: Any, **kwargs: Any) -> Any:
    """A device fault usually comes to light between two steps, in the wait for a result."""
    try:
        return original(*args, **kwargs)
    except Exception:
        state.serving.look_for_fault()
        raise


def sizes_for(runner: Any, batch: Any) -> tuple[list[int], int]:
    """Return a runner's sizes, and that of the batch: its tokens or its requests."""
    if runner is runner.model_runner.prefill_cuda_graph_runner:
        return runner.capture_num_tokens, len(batch.input_ids)
    return runner.capture_bs, batch.batch_size


def _why_eager(model_runner: Any, batch: Any) -> tuple[str, Reason]:
    if model_runner.is_draft_worker:
        return "boot/draft", Reason.NO_GRAPH
    kind = "decode" if batch.forward_mode.is_cuda_graph() else "prefill"
    runner = getattr(model_runner, f"{kind}_cuda_graph_runner")
    has_graphs = hasattr(runner, "backend")  # else it is None, or the eager runner
    sizes, size = sizes_for(runner, batch) if has_graphs else ([], 0)
    return f"boot/{kind}", Reason.TOO_LARGE if size > max(sizes, default=size) else Reason.NO_GRAPH
