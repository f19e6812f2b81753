"""Has the V2 runner capture one size at a time, and run eagerly where a size has no graph."""

import contextlib
import functools
import importlib
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch

from graphlife.engine.by_size import Size, activation_bytes, without_collections
from graphlife.engine.features import first_reason
from graphlife.engine.hook_points import Function, OnEveryStep
from graphlife_vllm import check_limits, recapture
from graphlife_vllm.rank import WorkerState, parallel_state, states

_DRIVER_BYTES_PER_LAYER = 64 << 10
"""What the driver takes for one size's graphs. A Llama of 8B's shape takes 48 KiB."""
_PLAN_BYTES = 8 << 20
"""What FlashInfer's attention keeps for each size of a full graph."""


def enable(state: WorkerState) -> None:
    """Every reason comes from the configuration or the model's classes, so all ranks agree."""
    if state.by_size.policy:
        runner = state.worker().model_runner
        obstacle = _obstacle(state, runner)
        state.by_size.enable(obstacle, None if obstacle else _late_obstacle(state.config, runner))
        if state.by_size.policy and state.config.compilation_config.cudagraph_mm_encoder:
            state.by_size.leave_out("not the encoder's graphs")


def _obstacle(state: WorkerState, runner: Any) -> str | None:
    if hasattr(runner, "cudagraph_dispatcher"):
        return "it needs the V2 model runner (VLLM_USE_V2_MODEL_RUNNER=1)"
    parallel, speculation = state.config.parallel_config, state.config.speculative_config
    is_dynamic = getattr(speculation, "uses_dynamic_speculative_decoding", bool)()
    obstacles = {
        "ranks outside the tensor-parallel group expect the same padding": (
            state.world.size() > parallel_state().get_tp_group().world_size
            or parallel.data_parallel_size > 1
            or parallel.enable_elastic_ep
        ),
        "micro-batches run on several threads": parallel.use_ubatching,
        "the number of draft tokens changes between steps": (
            is_dynamic or getattr(speculation, "enable_adaptive_verification", False)
        ),
        "some graphs are replayed inside others": hasattr(runner.model_state, "replay_cudagraphs"),
    }
    if runner.speculator is not None and not check_limits.is_known_draft(runner.speculator):
        return f"graphlife does not know how {type(runner.speculator).__name__} picks its graphs"
    return first_reason(obstacles)


def _late_obstacle(config: Any, runner: Any) -> str | None:
    if config.lora_config is not None:
        return "vLLM's capture would unload the LoRA adapters"
    if getattr(runner.speculator, "draft_logits", None) is not None:
        return "a warm-up would overwrite the draft's logits of live requests"
    reason = check_limits.obstacle(config, runner)
    return reason and f"no extra step is safe here ({reason})"


def boot(state: WorkerState, capture_model: Callable[[], Any]) -> Any:
    """Run a boot's ``capture_model()``, which under a lazy policy only lists the sizes."""
    _plan_for_graphs(state, True)
    if not state.by_size.policy.is_lazy or state.profile is not None:
        return capture_model()
    with without_collections():
        taken = capture_model()
    _unlock_workspace()
    # An extensible KV cache takes all that is free after the warm-up, and has no estimate.
    if _extensible_cache(state) is None or state.batch.is_live:
        return taken
    nbytes = _estimate(state)
    state.reservation = torch.empty(nbytes, dtype=torch.uint8, device=state.worker().device)
    return taken + nbytes


def end_reservation(state: WorkerState) -> None:
    """Free the room for late graphs, once the KV cache has been sized without it."""
    if state.reservation is not None:
        state.reservation = None
        if state.worker().device.type == "cuda":
            torch.cuda.empty_cache()


def capture(
    state: WorkerState, manager: Any, label_of: Callable[[Any], str], run: Callable[[], Any]
) -> None:
    """Take the place of a manager's ``capture()``, which ``run`` calls, in its session."""
    full, limit = "FULL", getattr(manager, "_max_full_descs_to_capture", None)  # in a profile
    by_mode = sorted(manager._capture_descs.items(), key=lambda pair: pair[0].name == full)
    descriptors = [d for mode, ds in by_mode for d in ds[: limit if mode.name == full else None]]
    headroom = _headroom(state)
    sizes = {
        each: Size(label_of(each), headroom + _activations(state, each.num_tokens))
        for each in descriptors
    }

    def capture_now(descriptor: Any, undo: ExitStack) -> None:
        _forget_on_failure(manager, descriptor, undo)
        capture_only(manager, descriptor, run)

    capture_only(manager, None, run)  # which lets the manager dispatch
    late = functools.partial(_capture_late, state, weakref.ref(manager))
    state.owners[manager] = state.by_size.own(sizes, capture_now, None if state.profile else late)


def capture_only(manager: Any, descriptor: Any, run: Callable[[], Any]) -> None:
    everything = manager._capture_descs
    manager._capture_descs = {} if descriptor is None else {descriptor.cg_mode: [descriptor]}
    try:
        run()
    finally:
        manager._capture_descs = everything


def widen_outputs(manager: Any, rows: int) -> None:
    """Give the manager's output buffers room for every size, before any graph writes to them.

    Early releases size them by the first batch that they run, which used to be the largest.
    """

    def widened(buffer: torch.Tensor) -> torch.Tensor:
        return buffer if len(buffer) >= rows else buffer.new_empty(rows, *buffer.shape[1:])

    if getattr(manager, "hidden_states", None) is not None and not manager.graphs:
        manager.hidden_states = widened(manager.hidden_states)
        manager.aux_hidden_states = [*map(widened, manager.aux_hidden_states)]


@OnEveryStep
def dispatch(original: Function) -> Function:
    """The draft's first step reads the target's metadata, which is padded only for a graph."""

    def to_existing_graph(manager: Any, *args: Any, **kwargs: Any) -> Any:
        descriptor = original(manager, *args, **kwargs)
        if not states or (owner := (state := states[-1]).owners.get(manager)) is None:
            return descriptor
        if owner.name.endswith("/draft-prefill") and state.target_lacks_graph:
            lacks = True
        else:
            lacks = owner.lacks(descriptor, is_live=state.batch.is_live)
        if owner.name.endswith("/target"):
            state.target_lacks_graph = lacks
        _plan_for_graphs(state, not lacks)
        if not lacks:
            return descriptor
        was_captured, manager._graphs_captured = manager._graphs_captured, False
        try:
            return original(manager, *args, **kwargs)
        finally:
            manager._graphs_captured = was_captured

    return to_existing_graph


def _capture_late(
    state: WorkerState, reference: Callable[[], Any], descriptor: Any, undo: ExitStack
) -> None:
    """Go through ``capture_model()`` again, for all that it sets up around a manager's capture."""
    manager, runner = reference(), state.worker().model_runner
    _forget_on_failure(manager, descriptor, undo)
    _plan_for_graphs(state, True)
    state.late = manager, descriptor
    try:
        with _sparing_live_blocks(runner):
            runner.capture_model()
    finally:
        state.late = None
        _unlock_workspace()


def _plan_for_graphs(state: WorkerState, is_on: bool) -> None:
    """FlashInfer's builder would otherwise keep a plan for each size of an unpadded eager batch."""
    if is_on:
        while state.eager_builders:
            state.eager_builders.pop().enable_cuda_graph = True
    elif not state.eager_builders:
        for builder in _planning_builders(state.worker().model_runner):
            builder.enable_cuda_graph = False
            state.eager_builders.add(builder)


def _planning_builders(runner: Any) -> list[Any]:
    by_cache = [*runner.attn_groups, *getattr(runner.speculator, "attn_groups", ())]
    builders = (each for groups in by_cache for group in groups for each in group.metadata_builders)
    return [each for each in builders if getattr(each, "enable_cuda_graph", False)]


def _forget_on_failure(manager: Any, descriptor: Any, undo: ExitStack) -> None:
    def forget_newer(entries: dict[Any, Any], count: int) -> None:
        while len(entries) > count:
            entries.popitem()

    undo.callback(manager.graphs.pop, descriptor, None)
    for wrapper in recapture.graph_wrappers():
        entries = vars(wrapper).get("concrete_cudagraph_entries", vars(wrapper).get("entries"))
        undo.callback(forget_newer, entries, len(entries))


@contextlib.contextmanager
def _sparing_live_blocks(runner: Any) -> Iterator[None]:
    """Point the dummy batches at the null block. A draft reads the requests' own tables."""
    tables = [each.gpu for each in runner.block_tables.block_tables] if runner.speculator else []
    with torch.inference_mode():
        saved = [table.clone() for table in tables]
        for table in (*runner.block_tables.input_block_tables, *tables):
            table.zero_()
    try:
        yield
    finally:
        with torch.inference_mode():
            for table, copy in zip(tables, saved, strict=True):
                table.copy_(copy)


def _unlock_workspace() -> None:
    """A later size may need more of it. Earlier graphs keep the buffers that it outgrows."""
    workspace = importlib.import_module("vllm.v1.worker.workspace")
    if workspace.is_workspace_manager_initialized():
        workspace.unlock_workspace()


def _extensible_cache(state: WorkerState) -> Any:
    return getattr(state.worker().model_runner, "extensible_kv_cache", None)


def _headroom(state: WorkerState) -> int:
    """Return what vLLM has measured for the activations of its largest eager step."""
    if (cache := _extensible_cache(state)) is not None:
        peaks = "reserved_headroom_bytes", "torch_reserve_growth_bytes"
        return max(int(getattr(cache, name, 0)) for name in peaks)
    worker = state.worker()
    for_graphs = getattr(worker, "cudagraph_memory_estimate", 0)  # which some releases include
    return max(0, int(getattr(worker, "peak_activation_memory", 0) - for_graphs))


def _activations(state: WorkerState, tokens: int) -> int:
    return activation_bytes(tokens, state.worker().model_runner.model_config.get_hidden_size())


def _estimate(state: WorkerState) -> int:
    """Allow the pool twice the largest size's activations, since sizes come in any order."""
    runner = state.worker().model_runner
    layers = len(state.config.compilation_config.static_forward_context)
    by_mode = runner.cudagraph_manager._capture_descs
    sizes = [each.num_tokens for descriptors in by_mode.values() for each in descriptors]
    pool = 2 * _activations(state, max(sizes, default=0))
    full = [ds for mode, ds in by_mode.items() if mode.name == "FULL"]
    plans = sum(map(len, full)) * len(_planning_builders(runner)) * _PLAN_BYTES
    return pool + len(sizes) * layers * _DRIVER_BYTES_PER_LAYER + plans
