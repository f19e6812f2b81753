"""Wraps the release of a scheduler's memory, and its shutdown."""

from typing import Any

from graphlife.engine.hook_points import Function
from graphlife_sglang import rank
from graphlife_sglang.rank import SchedulerState, for_scheduler


@for_scheduler
def pause(state: SchedulerState, original: Function, saver: Any, tag: str) -> Any:
    """Suspend the graphs, except for a tag that covers no memory and may never be resumed."""
    state.updates.announce()  # a paused graph is not examined, so it has to come first
    if tag != "cuda_graph" or state.has_pausable_pool:
        state.sleep.pause([tag])
    return original(saver, tag)


@for_scheduler
def resume(state: SchedulerState, original: Function, saver: Any, tag: str) -> Any:
    result = original(saver, tag)
    state.sleep.wake([tag])
    return result


@for_scheduler
def shutdown(state: SchedulerState, original: Function, *args: Any, **kwargs: Any) -> Any:
    rank.current = None
    return state.shutdown.close_before(lambda: original(*args, **kwargs))
