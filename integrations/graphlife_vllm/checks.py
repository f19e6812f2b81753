"""Has the V2 runner's graphs checked on live steps, and runs a retired one's steps eagerly."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from graphlife.engine.checks import EngineGraph, Step
from graphlife.engine.hook_points import Function, OnEveryStep
from graphlife_vllm import eager
from graphlife_vllm.batch import Batch, Captured, DraftCall, bounds_of
from graphlife_vllm.rank import WorkerState, for_active_worker, for_worker, parallel_state, states

_Result = TypeVar("_Result")


def key_of(manager: Any, descriptor: Any) -> tuple[int, Any]:
    """The manager itself would keep its graphs alive, and a key lasts until they end."""
    return id(manager), descriptor if descriptor.cg_mode.name == "FULL" else descriptor.num_tokens


@contextlib.contextmanager
def capturing(state: WorkerState, owner: str, manager: Any, descriptor: Any) -> Iterator[None]:
    """Put the graphs of one batch under the check, if their owner's can be checked."""
    with _dummy_batch(state) as batch:
        if owner not in state.checked_owners:
            yield
            return
        key = key_of(manager, descriptor)
        has_custom = not getattr(_custom_all_reduce(), "disabled", True)
        with state.checks.capturing(key):
            yield
    if (graph := state.checks.find(key)) is not None and graph.notes is None:
        bounds = bounds_of(batch.metadata)
        graph.notes = Captured(bounds, batch.longest_query, batch.draft_call, has_custom)


@for_active_worker
def capture_draft(
    state: WorkerState, original: Function, manager: Any, forward_fn: Function, *a: Any, **kw: Any
) -> Any:
    def forward(num_reqs: int, *args: Any, **options: Any) -> Any:
        # Only the name, since the method would keep the model alive.
        state.batch.draft_call = DraftCall(forward_fn.__name__, num_reqs, options)
        return forward_fn(num_reqs, *args, **options)

    return original(manager, forward if state.checked_owners else forward_fn, *a, **kw)


@for_worker
def dummy_run(state: WorkerState, original: Function, *args: Any, **kwargs: Any) -> Any:
    with _dummy_batch(state):
        return original(*args, **kwargs)


@OnEveryStep
def note_inputs(original: Function) -> Function:
    def prepare_inputs(model_state: Any, input_batch: Any, *args: Any, **kwargs: Any) -> Any:
        more_inputs = original(model_state, input_batch, *args, **kwargs)
        if states and (state := states[-1]).checked_owners:
            state.batch.inputs, state.batch.more_inputs = input_batch, more_inputs
        return more_inputs

    return prepare_inputs


@OnEveryStep
def note_metadata(original: Function) -> Function:
    def build_attn_metadata(*args: Any, **kwargs: Any) -> Any:
        metadata = original(*args, **kwargs)
        if states and (state := states[-1]).checked_owners:
            state.batch.metadata, state.batch.built_from = metadata, kwargs
        return metadata

    return build_attn_metadata


@OnEveryStep
def check_full(original: Function) -> Function:
    """Wrap the base class's method. The target's manager then returns its buffers."""

    def run_fullgraph(manager: Any, desc: Any) -> Any:
        if states and (graph := (state := states[-1]).checks.find((id(manager), desc))):
            counts = state.batch.is_live and (graph.notes.is_plain or _counts(state, graph, desc))
            if (counts and graph.is_due()) or graph.is_retired:
                return _run(state, graph, _full_step(state, graph, original, manager, desc))
        return original(manager, desc)

    return run_fullgraph


@OnEveryStep
def check_pieces(original: Function) -> Function:
    def run_pw_graph(manager: Any, model: Any, model_inputs: Mapping[str, Any]) -> Any:
        is_checked = states and (state := states[-1]).checked_owners
        if is_checked and (graph := state.checks.find((id(manager), eager.padded_size()))):
            counts = state.batch.is_live and not _may_have_images(state)
            if (counts and graph.is_due()) or graph.is_retired:
                replay = functools.partial(original, manager, model, model_inputs)
                runner = state.worker().model_runner
                step = eager.of_pieces(runner, state.batch, model_inputs, replay)
                return _run(state, graph, step)
        return original(manager, model, model_inputs)

    return run_pw_graph


@contextlib.contextmanager
def _dummy_batch(state: WorkerState) -> Iterator[Batch]:
    """Keep the block's steps from counting, and let go of their metadata afterwards."""
    earlier, state.batch = state.batch, Batch(is_live=False)
    try:
        yield state.batch
    finally:
        state.batch = earlier


def _counts(state: WorkerState, graph: EngineGraph, descriptor: Any) -> bool:
    """Return whether this live step of a full graph moves it towards its next check."""
    captured: Captured = graph.notes
    # Early releases replay a mixed batch's graph for longer queries than it was captured with.
    # Their eager step picks other kernels, which round differently.
    is_uniform = bool(descriptor.uniform_token_count)
    if not (is_uniform or state.batch.longest_query <= captured.longest_query):
        return False
    if _may_have_images(state):
        return False
    # A prompt of one token runs in a decode graph, and would pass in one that ignores the KV cache.
    if not captured.has_met_context:
        captured.has_met_context = state.batch.has_context
        if captured.has_met_context and captured.has_run:
            graph.request("the first step with a context")
        captured.has_run = True
    takes_images = state.worker().model_runner.supports_mm_inputs
    captured.is_plain = is_uniform and captured.has_met_context and not takes_images
    return True


def _may_have_images(state: WorkerState) -> bool:
    """A forward pass may use up a prompt's image features, as Qwen3-VL's does."""
    takes_images = state.worker().model_runner.supports_mm_inputs
    return bool(takes_images and state.batch.inputs.is_prefilling_np.any())


def _full_step(
    state: WorkerState, graph: EngineGraph, original: Function, manager: Any, descriptor: Any
) -> Step[None]:
    runner, replay = state.worker().model_runner, functools.partial(original, manager, descriptor)
    captured: Captured = graph.notes
    bounds = {} if graph.is_retired else captured.bounds
    if (call := captured.draft_call) is None:
        return eager.of_target(runner, state.batch, bounds, descriptor, replay)
    is_prefill = manager is runner.speculator.prefill_cudagraph_manager
    return eager.of_draft(runner, state.batch, bounds, descriptor, replay, call, is_prefill)


def _run(state: WorkerState, graph: EngineGraph, step: Step[_Result]) -> _Result:
    """Check a graph that is due, or run the step of a retired one."""
    if graph.is_retired:
        return step.eager()
    with contextlib.ExitStack() as stack:
        # A recapture leaves it out, and NCCL adds the ranks up in another order.
        if (custom := _custom_all_reduce()) and not graph.notes.has_custom_all_reduce:
            stack.callback(setattr, custom, "disabled", custom.disabled)
            custom.disabled = True
        return graph.check(step)


def _custom_all_reduce() -> Any:
    return getattr(parallel_state().get_tp_group().device_communicator, "ca_comm", None)
