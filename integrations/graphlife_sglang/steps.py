"""Wraps what a serving scheduler runs: the requests that change weights, batches, and outputs."""

from typing import Any

from graphlife.engine.features import UPDATES
from graphlife.engine.hook_points import Function, OnEveryStep
from graphlife_sglang import rank
from graphlife_sglang.graphs import SchedulerGraphs
from graphlife_sglang.rank import SchedulerState, for_scheduler


@for_scheduler
def announce(state: SchedulerState, original: Function, *args: Any, **kwargs: Any) -> Any:
    state.updates.announce()
    return original(*args, **kwargs)


@OnEveryStep
def run_batch(original: Function) -> Function:
    """A prebuilt batch runs no model, and only on some data-parallel ranks, so it casts no vote."""

    def step(scheduler: Any, batch: Any, pp_proxy_tensors: Any = None) -> Any:
        if (state := rank.current) is not None:
            is_due = state.updates.is_due() and UPDATES in state.features.on
            if is_due and not batch.forward_mode.is_prebuilt():
                state.updates.before_step(SchedulerGraphs(state, scheduler))
            if state.by_size.due:
                state.by_size.before_step()
            if pp_proxy_tensors is not None and state.recapture.has_dropped:
                pp_proxy_tensors = _without_padding(pp_proxy_tensors, batch)
        try:
            return original(scheduler, batch, pp_proxy_tensors)
        finally:
            if state is not None:
                state.serving.end_step()

    return step


def _without_padding(pp_proxy_tensors: Any, batch: Any) -> Any:
    """The previous stage may have kept its graphs, which pad the batch. An eager one does not."""
    if batch.global_num_tokens is not None or not batch.spec_algorithm.is_none():
        return pp_proxy_tensors  # SGLang pads these batches in eager mode too
    is_decode = batch.forward_mode.is_decode()
    return pp_proxy_tensors[: batch.batch_size() if is_decode else batch.extend_num_tokens]


@OnEveryStep
def check_output(original: Function) -> Function:
    """Raise instead of sending a broken step's result, which has reached the host by now."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        if (state := rank.current) is not None:
            state.dispatch.check()
        return original(*args, **kwargs)

    return checked
