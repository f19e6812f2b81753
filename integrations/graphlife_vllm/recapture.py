"""Makes a worker run without its graphs, and capture them again, in either model runner."""

import contextlib
import importlib
import pkgutil
from collections.abc import Set
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from graphlife import current_session
from graphlife.engine.features import first_reason
from graphlife.engine.hook_points import Function
from graphlife_vllm.rank import WorkerState, for_active_worker, parallel_state, states

_WRAPPERS = (
    "vllm.compilation.cuda_graph:CUDAGraphWrapper",
    "vllm.compilation.breakable_cudagraph:BreakableCUDAGraphWrapper",
)
_COMPILED = "vllm.compilation.wrapper:TorchCompileWithNoGuardsWrapper"


def graph_wrappers() -> list[Any]:
    """Return the holders of piecewise and breakable graphs, of all engines in the process."""
    return [each for path in _WRAPPERS for each in pkgutil.resolve_name(path)._all_instances]


def remember(state: WorkerState) -> None:
    """After a capture, note the models, and the graph wrappers that are no other engine's."""
    for wrapper in graph_wrappers():
        if not any(wrapper in other.wrappers for other in states):
            state.wrappers.add(wrapper)
    for function in state.compiled:
        _release_parameters(function.example_inputs)
    state.updates.remember(_models(state.worker().model_runner))


@for_active_worker
def note_compiled(
    state: WorkerState, original: Function, function: Any, *args: Any, **kwargs: Any
) -> None:
    original(function, *args, **kwargs)
    state.compiled.add(function)


def _release_parameters(example_inputs: Any) -> None:
    """Keep only their forms. Compiled code never reads these, but would keep a replaced model."""
    for index, example in enumerate(example_inputs if isinstance(example_inputs, list) else ()):
        if isinstance(example, nn.Parameter):
            form = example.shape, example.stride()
            example_inputs[index] = torch.empty_strided(*form, dtype=example.dtype, device="meta")


@for_active_worker
def graph_capture(
    state: WorkerState, original: Function, group: Any, graph_capture_context: Any = None
) -> Any:
    """Reuse the boot's streams, since torch keeps a workspace of cuBLAS's for each stream.

    It also keeps a pool's free blocks by stream, so sizes that are captured apart need one stream.
    """
    if graph_capture_context is not None and (session := current_session()) is not None:
        name = session._scope.name.partition("/")[2]
        if state.recapture.is_running or session._scope.is_attempting:
            graph_capture_context.stream = state.streams.get(name, graph_capture_context.stream)
        state.streams[name] = graph_capture_context.stream
    return original(group, graph_capture_context)


@attrs.frozen
class WorkerGraphs:
    """A worker's `EngineGraphs`. ``ended`` has the requests that its next step will remove."""

    _state: WorkerState
    _ended: Set[str]

    @property
    def groups(self) -> list[Any]:
        """Data-parallel engines get an update one by one, so each votes alone.

        At each step, vLLM has them all run eagerly if one does.
        """
        parallel, groups = self._state.config.parallel_config, parallel_state()
        if parallel.data_parallel_size == 1 and not parallel.enable_elastic_ep:
            return [self._state.world]
        axes = groups.get_tp_group(), groups.get_pcp_group(), groups.get_pp_group()
        return [axis.cpu_group for axis in axes]

    def is_idle(self) -> bool:
        runner = self._runner
        requests = runner.requests if self._is_v1 else runner.req_states.req_id_to_index
        return bool(requests.keys() <= self._ended)

    def obstacle(self) -> str | None:
        parallel, runner = self._state.config.parallel_config, self._runner
        obstacles = {
            "data-parallel engines would have to capture in the same step": (
                parallel.data_parallel_size > 1 or parallel.enable_elastic_ep
            ),
            "the model was compiled for parameters of another dtype, shape or strides": (
                self._state.has_stopped_compiled_code
            ),
            "vLLM's capture would unload the LoRA adapters": (
                runner.lora_config and runner.list_loras()
            ),
            "vLLM's capture would use blocks of the KV cache": (
                getattr(runner, "adaptive_verification", None) is not None
                or (self._is_v1 and parallel.decode_context_parallel_size > 1)
            ),
        }
        return first_reason(obstacles)

    def serve_eagerly(self) -> None:
        for manager in self._state.managers:
            manager.graphs.clear()
            manager._graphs_captured = False
        for wrapper in self._state.wrappers:
            wrapper.clear_graphs()
        if self._is_v1:
            self._dispatch_to_graphs(False)
            self._runner.encoder_cudagraph_manager = None  # its capture makes a new one
        else:
            encoder = getattr(self._runner.model_state, "encoder_runner", None)
            if (manager := getattr(encoder, "cudagraph_manager", None)) is not None:  # from 0.28
                manager.clear()

    def stop_compiled_code(self) -> None:
        """vLLM drops Dynamo's guards, so its code takes a new parameter to have the old layout."""
        compiled = pkgutil.resolve_name(_COMPILED)
        for model in _models(self._runner):
            for module in model.modules():
                if isinstance(module, compiled) and not getattr(module, "do_not_compile", True):
                    module.do_not_compile = self._state.has_stopped_compiled_code = True

    def capture(self) -> None:
        runner = self._runner
        self._use_a_new_pool()
        self._forget_blocks()
        if self._is_v1:
            self._dispatch_to_graphs(True)
        without_load_counts = getattr(getattr(runner, "eplb", None), "suppress", None)
        try:
            with (without_load_counts or contextlib.nullcontext)():
                runner.capture_model()
        finally:  # a failure leaves vLLM's dummy adapters, which have the ids of real ones
            runner.maybe_remove_all_loras(runner.lora_config)
        remember(self._state)

    @property
    def _runner(self) -> Any:
        return self._state.worker().model_runner

    @property
    def _is_v1(self) -> bool:
        return hasattr(self._runner, "cudagraph_dispatcher")

    def _dispatch_to_graphs(self, is_on: bool) -> None:
        for owner in (self._runner, _drafter(self._runner)):
            if (dispatcher := getattr(owner, "cudagraph_dispatcher", None)) is not None:
                dispatcher.keys_initialized = is_on

    def _use_a_new_pool(self) -> None:
        """torch refuses a pool whose graphs are all gone, while any tensor is left in it."""
        platform = importlib.import_module("vllm.platforms").current_platform
        pool = type(platform)._global_graph_pool = platform.graph_pool_handle()
        for manager in self._state.managers:
            manager.pool = pool
        for wrapper in self._state.wrappers:
            wrapper.graph_pool = pool

    @torch.inference_mode()
    def _forget_blocks(self) -> None:
        """Point the dummy batches at the null block. The last batch's may hold a prefix."""
        runner = self._runner
        if not self._is_v1:
            by_request = (table.gpu for table in runner.block_tables.block_tables)  # for a draft
            for table in (*runner.block_tables.input_block_tables, *by_request):
                table.zero_()
            return
        runner.input_batch.block_table.clear()
        for name, slots in getattr(_drafter(runner), "__dict__", {}).items():
            if name.endswith("slot_mapping_buffer") and isinstance(slots, Tensor):
                slots.zero_()


def _drafter(runner: Any) -> Any:
    return getattr(runner, "speculator", None) or getattr(runner, "drafter", None)


def _models(runner: Any) -> list[nn.Module]:
    models: list[Any] = [runner.get_model(), getattr(_drafter(runner), "model", None)]
    unwrapped = (model.unwrap() if hasattr(model, "unwrap") else model for model in models)
    return [model for model in unwrapped if isinstance(model, nn.Module)]
