"""Describes a replay of the V2 runner's to the check: its eager twin, results and state."""

import copy
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from graphlife.engine.checks import Step
from graphlife_vllm.batch import Batch, Bounds, DraftCall, with_bounds

_BYTES_PER_HIDDEN = 64
"""For each element of the hidden states: a layer's activations, and the check's own copies."""
_BYTES_PER_LOGIT = 8


def of_target(
    runner: Any, batch: Batch, bounds: Bounds, descriptor: Any, replay: Callable[[], None]
) -> Step[None]:
    """The eager step leaves its results where the graph does, in the manager's buffers."""
    manager, inputs, size = runner.cudagraph_manager, batch.inputs, descriptor.num_tokens
    buffers = [manager.hidden_states, *manager.aux_hidden_states]
    model_inputs = _model_inputs(runner, batch)

    def eager() -> None:
        with _contexts().set_forward_context(
            with_bounds(batch.metadata, bounds),
            runner.vllm_config,
            num_tokens=size,
            batch_descriptor=_contexts().BatchDescriptor(num_tokens=size),
            slot_mapping=_slots(batch),
            is_padding=inputs.is_padding,
        ):
            output = runner.model(**model_inputs)
        for buffer, result in zip(buffers, _tensors(output), strict=False):
            buffer[:size] = result

    return Step(
        replay=replay,
        eager=eager,
        real_rows=lambda _: [buffer[: inputs.num_tokens] for buffer in buffers],
        state=_activations(model_inputs, inputs.num_tokens),
        spare_bytes=_spare_bytes(runner, size),
    )


def of_draft(
    runner: Any,
    batch: Batch,
    bounds: Bounds,
    descriptor: Any,
    replay: Callable[[], None],
    call: DraftCall,
    is_prefill: bool,
) -> Step[None]:
    """A draft's graph also samples, and overwrites its inputs with those of its next step."""
    draft, num_reqs = runner.speculator, batch.inputs.num_reqs
    rows = batch.inputs.num_tokens if is_prefill else num_reqs
    is_fused = not is_prefill and getattr(draft, "supports_decode_metadata_update", False)

    @functools.cache
    def prepare() -> tuple[Mapping[str, Any], Any]:
        if is_fused:  # vLLM builds no metadata for a graph of all later steps
            draft._build_uniform_attn_metadata(
                batch_desc=descriptor,
                num_reqs=num_reqs,
                num_query_per_req=1,
                seq_lens_cpu_upper_bound=batch.inputs.seq_lens_cpu_upper_bound,
                step=1,
            )
        return batch.metadata, _slots(batch)

    def eager() -> None:
        metadata, slots = prepare()
        sizes, metadata = (call.num_reqs, descriptor.num_tokens), with_bounds(metadata, bounds)
        getattr(draft, call.method)(*sizes, metadata, slots, None, _no_graph(), **call.options)

    # The check compares the state too, so it leaves out the padded rows that hold garbage.
    buffers = draft.input_buffers
    results = [draft.draft_tokens[:num_reqs], draft.hidden_states[:rows]]
    state = [*results, buffers.input_ids[:rows], buffers.positions, buffers.seq_lens]
    state += _tensors([draft.current_draft_step, getattr(draft, "sample_src_positions", None)])
    logits = call.num_reqs * draft.vocab_size * _BYTES_PER_LOGIT
    return Step(
        replay=replay,
        eager=eager,
        real_rows=lambda _: results,
        state=state,
        spare_bytes=_spare_bytes(runner, descriptor.num_tokens) + logits,
    )


def of_pieces(
    runner: Any, batch: Batch, model_inputs: Mapping[str, Any], forward: Callable[[], Any]
) -> Step[Any]:
    """Each run gets a copy of vLLM's forward context, in which MoE layers count themselves."""
    context, rows = _contexts().get_forward_context(), batch.inputs.num_tokens
    size = context.batch_descriptor.num_tokens

    def run(mode: Any) -> Any:
        fresh = copy.copy(context)
        fresh.cudagraph_runtime_mode = mode
        with _contexts().override_forward_context(fresh):
            return forward()

    return Step(
        replay=functools.partial(run, context.cudagraph_runtime_mode),
        eager=functools.partial(run, _no_graph()),
        real_rows=lambda output: [each[:rows] for each in _tensors(output) if len(each) == size],
        state=_activations(model_inputs, rows),
        spare_bytes=_spare_bytes(runner, size),
        can_capture=False,
    )


def padded_size() -> int:
    """Return the number of tokens by which vLLM chooses the pieces of this forward pass."""
    return int(_contexts().get_forward_context().batch_descriptor.num_tokens)


def _model_inputs(runner: Any, batch: Batch) -> dict[str, Any]:
    input_ids, embeds = batch.inputs.input_ids, None
    if getattr(runner, "uses_inputs_embeds", runner.supports_mm_inputs):  # from 0.29
        # Despite its name, this returns the buffer that holds the live embeddings.
        embeds = runner.model_state.dummy_inputs_embeds(batch.inputs.num_tokens_after_padding)
        input_ids = input_ids if getattr(runner.model, "requires_raw_input_tokens", False) else None
    common = {"input_ids": input_ids, "positions": batch.inputs.positions, "inputs_embeds": embeds}
    return {**common, "intermediate_tensors": None, **batch.more_inputs}


def _activations(model_inputs: Mapping[str, Any], rows: int) -> list[Tensor]:
    """Return the real rows of the inputs that a first layer may use as its residual."""
    return [each[:rows] for each in _tensors([*model_inputs.values()]) if each.is_floating_point()]


def _tensors(nest: Any) -> Iterator[Tensor]:
    if isinstance(nest, Tensor):
        yield nest
    elif isinstance(nest, list | tuple):
        for each in nest:
            yield from _tensors(each)


def _slots(batch: Batch) -> Any:
    by_layer = importlib.import_module("vllm.v1.worker.gpu.attn_utils").build_slot_mappings_by_layer
    return by_layer(batch.built_from["slot_mappings"], batch.built_from["kv_cache_config"])


def _spare_bytes(runner: Any, size: int) -> int:
    return int(size * runner.model_config.get_hidden_size() * _BYTES_PER_HIDDEN)


def _no_graph() -> Any:
    return _contexts().CUDAGraphMode.NONE


@functools.cache
def _contexts() -> Any:
    return importlib.import_module("vllm.forward_context")
