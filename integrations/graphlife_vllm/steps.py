"""Wraps what a serving engine runs: the calls that may change weights, the steps, their outputs."""

from typing import Any

from graphlife.engine.adapter import is_nvidia
from graphlife.engine.hook_points import Function, OnEveryStep
from graphlife_vllm.rank import WorkerState, activate, for_worker, states
from graphlife_vllm.recapture import WorkerGraphs

_CHANGE_NO_WEIGHT = (
    *("compute_weight_checksums", "flush_aux_output", "get_model_inspection"),
    *("has_incomplete_weight_update", "notify_kv_cache_ready", "update_max_model_len"),
)
"""The calls that vLLM's engine core makes by the route that it offers to other code."""


def collective_rpc(
    original: Function, core: Any, method: Any, timeout: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Tell every worker first. A worker could not tell that its peers get the same call.

    ``reload_weights``, weight transfer, ``apply_model`` and worker extensions all come this way.
    """
    if method not in _CHANGE_NO_WEIGHT and is_nvidia(core.vllm_config.device_config.device_type):
        core.model_executor.collective_rpc(announce, timeout)
    return original(core, method, timeout, *args, **kwargs)


def announce(worker_wrapper: Any) -> None:
    """With an external launcher, each rank has an engine core, and may get a call alone."""
    for state in states:
        if state.worker() is worker_wrapper.worker:
            executor = state.config.parallel_config.distributed_executor_backend
            state.updates.announce(on_every_rank=executor != "external_launcher")


@OnEveryStep
def execute_model(original: Function) -> Function:
    """Act before the worker posts a receive from another stage, which would block a capture."""

    def step(worker: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        state = states[-1] if states and states[-1].worker() is worker else activate(worker)
        if state and state.updates.is_due() and scheduler_output.total_num_scheduled_tokens:
            preempted = scheduler_output.preempted_req_ids or ()
            ended = {*scheduler_output.finished_req_ids, *preempted}
            state.updates.before_step(WorkerGraphs(state, ended))
        if state and state.by_size.due and scheduler_output.total_num_scheduled_tokens:
            state.by_size.before_step()
        try:
            return original(worker, scheduler_output, *args, **kwargs)
        finally:
            if state:
                state.serving.end_step()

    return step


@for_worker
def execute_dummy_batch(state: WorkerState, original: Function, *args: Any, **kwargs: Any) -> Any:
    """An idle data-parallel engine replays its graphs too."""
    if state.updates.is_due():
        state.updates.before_step(WorkerGraphs(state, set()))
    try:
        return original(*args, **kwargs)
    finally:
        state.serving.end_step()


@OnEveryStep
def check_output(original: Function) -> Function:
    """Raise instead of returning a broken step's result. It may run on vLLM's output thread."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        for state in states:
            state.dispatch.check()
        return output

    return checked
