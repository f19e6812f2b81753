"""Has the V2 runner's graphs checked on live steps, and runs a retired one's steps eagerly."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

from graphlife.engine.checks import CheckedGraph, Step
from graphlife.engine.hook_points import Function
from graphlife_vllm import eager
from graphlife_vllm.batch import Batch, Captured, DraftCall, bounds_of
from graphlife_vllm.rank import WorkerState, for_active_worker, for_worker, parallel_state, states

_Result = TypeVar("_Result")


@contextlib.contextmanager
def capturing(state: WorkerState, owner: str, manager: Any, descriptor: Any) -> Iterator[None]:
    """Put the graphs of one batch under the check, if their owner's can be checked."""
    if owner not in state.checked_owners:
        yield
        return
    is_full = descriptor.cg_mode.name == "FULL"
    key = _key(manager, descriptor if is_full else descriptor.num_tokens)
    batch = state.batch = Batch(is_live=False)
    has_custom = not getattr(_custom_all_reduce(), "disabled", True)
    try:
        with state.checks.capturing(key):
            yield
    finally:
        state.batch = None
    if (graph := state.checks.find(key)) is not None:
        bounds = bounds_of(batch.metadata)
        captured = Captured(bounds, batch.longest_query, batch.draft_call, has_custom)
        state.captured.setdefault(graph, captured)


@for_active_worker
def capture_draft(
    state: WorkerState, original: Function, manager: Any, forward_fn: Function, *a: Any, **kw: Any
) -> Any:
    def forward(num_reqs: int, *args: Any, **options: Any) -> Any:
        if state.batch is not None:  # only the name, since the method would keep the model alive
            state.batch.draft_call = DraftCall(forward_fn.__name__, num_reqs, options)
        return forward_fn(num_reqs, *args, **options)

    return original(manager, forward if state.checked_owners else forward_fn, *a, **kw)


@for_worker
def execute_model(
    state: WorkerState,
    original: Function,
    runner: Any,
    scheduler_output: Any,
    intermediate_tensors: Any = None,
    dummy_run: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Start a batch, which lasts for the draft's steps too. The warm-up's requests get none."""
    if state.has_booted and state.checked_owners:
        state.batch = Batch(is_live=not dummy_run)
    return original(runner, scheduler_output, intermediate_tensors, dummy_run, *args, **kwargs)


def note_inputs(original: Function, model_state: Any, input_batch: Any, *a: Any, **kw: Any) -> Any:
    more_inputs = original(model_state, input_batch, *a, **kw)
    if states and (batch := states[-1].batch) is not None:
        batch.inputs, batch.more_inputs = input_batch, more_inputs
        # A forward pass may use up a prompt's image features, as Qwen3-VL's does.
        if batch.is_live and states[-1].worker().model_runner.supports_mm_inputs:
            batch.is_live = not input_batch.is_prefilling_np.any()
    return more_inputs


def note_metadata(original: Function, *args: Any, **kwargs: Any) -> Any:
    metadata = original(*args, **kwargs)
    if states and (batch := states[-1].batch) is not None:
        batch.metadata, batch.built_from = metadata, kwargs
    return metadata


@for_active_worker
def run_fullgraph(state: WorkerState, original: Function, manager: Any, desc: Any) -> Any:
    """Wrap the base class's method. The target's manager then returns its buffers."""
    if (batch := state.batch) is None or (graph := state.checks.find(_key(manager, desc))) is None:
        return original(manager, desc)
    captured, replay = state.captured[graph], functools.partial(original, manager, desc)
    # Early releases replay a mixed batch's graph for longer queries than it was captured with.
    # Their eager step picks other kernels, which round differently.
    is_comparable = desc.uniform_token_count or batch.longest_query <= captured.longest_query
    counts = batch.is_live and bool(is_comparable)
    if counts and not captured.has_met_context:
        _note_context(graph, captured, batch)

    def describe() -> Step[None]:
        runner, bounds = state.worker().model_runner, {} if graph.is_retired else captured.bounds
        if (call := captured.draft_call) is None:
            return eager.of_target(runner, batch, bounds, desc, replay)
        is_prefill = manager is runner.speculator.prefill_cudagraph_manager
        return eager.of_draft(runner, batch, bounds, desc, replay, call, is_prefill)

    return _run(state, graph, counts, replay, describe)


@for_active_worker
def run_pw_graph(
    state: WorkerState, original: Function, manager: Any, model: Any, inputs: Mapping[str, Any]
) -> Any:
    batch, replay = state.batch, functools.partial(original, manager, model, inputs)
    if batch is None or (graph := state.checks.find(_key(manager, eager.padded_size()))) is None:
        return replay()

    def describe() -> Step[Any]:
        return eager.of_pieces(state.worker().model_runner, batch, inputs, replay)

    return _run(state, graph, batch.is_live, replay, describe)


def _run(
    state: WorkerState,
    graph: CheckedGraph,
    counts: bool,
    replay: Callable[[], _Result],
    describe: Callable[[], Step[_Result]],
) -> _Result:
    """Run a step. Only one that ``counts`` moves the graph towards its next check."""
    if graph.is_retired:
        graph.count_step()
        return describe().eager()
    if not (counts and graph.is_due()):
        return replay()
    with contextlib.ExitStack() as stack:
        # A recapture leaves it out, and NCCL adds the ranks up in another order.
        if (custom := _custom_all_reduce()) and not state.captured[graph].has_custom_all_reduce:
            stack.callback(setattr, custom, "disabled", custom.disabled)
            custom.disabled = True
        return graph.check(describe())


def _custom_all_reduce() -> Any:
    return getattr(parallel_state().get_tp_group().device_communicator, "ca_comm", None)


def _note_context(graph: CheckedGraph, captured: Captured, batch: Batch) -> None:
    """Check again if the graph has only met new prompts, which look like the capture's batch.

    A prompt of one token runs in a decode graph, and would pass in one that ignores the KV cache.
    """
    captured.has_met_context = batch.has_context
    if captured.has_met_context and captured.has_run:
        graph.request("the first step with a context")
    captured.has_run = True


def _key(manager: Any, batch: Hashable) -> Hashable:
    """The manager itself would keep its graphs alive, and a key lasts until they end."""
    return id(manager), batch
