"""Wraps a worker's loading, sleep and shutdown."""

from collections.abc import Callable, Iterable
from typing import Any

from graphlife.engine.aborter import EXIT_TIMEOUT
from graphlife.engine.features import UPDATES
from graphlife.engine.hook_points import Function
from graphlife_vllm import by_size, check_limits, dispatch, recapture
from graphlife_vllm.rank import WorkerState, envs, for_worker, logger, parallel_state, states


@for_worker
def load_model(state: WorkerState, original: Function, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    dispatch.enable(state)
    check_limits.enable(state)
    if _runs_in_a_ray_graph(state):
        reason = "Ray's compiled graph bypasses the worker. Set VLLM_USE_RAY_V2_EXECUTOR_BACKEND=1"
        state.features.switch_off(UPDATES, reason)
    by_size.enable(state)
    state.features.log(logger)
    return result


@for_worker
def warm_up(state: WorkerState, original: Function, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    by_size.end_reservation(state)
    state.batch.is_live = True  # the warm-up's requests were not
    state.log_boot(logger)
    replica = state.config.parallel_config.data_parallel_index
    state.serving.start(parallel_state().get_tp_group().cpu_group, replica)
    if UPDATES in state.features.on:
        recapture.remember(state)
    return result


def _runs_in_a_ray_graph(state: WorkerState) -> bool:
    is_ray = state.config.parallel_config.distributed_executor_backend == "ray"
    return is_ray and not getattr(envs(), "VLLM_USE_RAY_V2_EXECUTOR_BACKEND", True)  # up to 0.32


@for_worker
def sleep(state: WorkerState, original: Function, *args: Any, **kwargs: Any) -> Any:
    return _pause(state, ("weights", "kv_cache"), lambda: original(*args, **kwargs))


@for_worker
def discard(state: WorkerState, original: Function, worker: Any, tags: Iterable[str]) -> Any:
    return _pause(state, tags, lambda: original(worker, tags))


def _pause(state: WorkerState, tags: Iterable[str], pause: Callable[[], Any]) -> Any:
    state.updates.announce()  # a trainer in this process needs no call of vLLM's for an update
    were_awake = state.sleep.pause(tags)
    try:
        return pause()
    except ValueError:  # vLLM has refused on every rank, paused nothing, and will not wake up
        state.sleep.wake(were_awake)
        raise


@for_worker
def wake_up(state: WorkerState, original: Function, worker: Any, tags: Any = None) -> Any:
    result = original(worker, tags)
    state.sleep.wake(tags)
    return result


@for_worker
def shutdown(state: WorkerState, original: Function, *args: Any, **kwargs: Any) -> Any:
    timeout = EXIT_TIMEOUT
    if state.config.parallel_config.distributed_executor_backend == "mp":
        # vLLM signals a worker that is slow to exit. Half the time is left for its own clean-up.
        timeout = max(float(envs().VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS) / 2, 1)
    states.remove(state)
    return state.shutdown.close_before(lambda: original(*args, **kwargs), timeout)
