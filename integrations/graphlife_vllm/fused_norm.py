"""Decides which all-reduces and norms go to our fused kernel, and which to FlashInfer's."""

import inspect
import sys
from typing import Any

from torch import Tensor

from graphlife.engine.features import FUSED_NORM
from graphlife.engine.hook_points import Function
from graphlife_vllm.rank import FLASHINFER, WorkerState, parallel_state

_THEIR_PASS = "AllReduceFusionPass"
_PASS_KEY = "post_grad_custom_post_pass"
_LARGEST_FUSED = 256 << 10
"""Above it, the sum and the norm are two launches, and the sum may go to vLLM."""


def enable(state: WorkerState, group: Any) -> str | None:
    """Add our pass, and a range of batch sizes for it, so that larger ones keep vLLM's code.

    The range depends on no measurement. vLLM warms each range up in a step that is collective over
    its data-parallel engines, whose cutoffs may differ.
    """
    compilation, model = state.config.compilation_config, state.config.model_config
    if not compilation.mode or compilation.mode.name != "VLLM_COMPILE":
        state.features.details[FUSED_NORM] = "only where an uncompiled model asks for it"
        return None
    if compilation.backend != "inductor":
        return f"vLLM compiles with {compilation.backend!r}, not with Inductor"
    if _PASS_KEY in compilation.inductor_compile_config:
        return f"vLLM's {_PASS_KEY} is taken"
    nbytes = min(state.dispatch.max_bytes or _LARGEST_FUSED, _LARGEST_FUSED)
    if not (tokens := nbytes // (model.get_hidden_size() * model.dtype.itemsize)):
        return "one token is above GRAPHLIFE_ALL_REDUCE_MAX"
    if tokens < max(ends := compilation.compile_ranges_endpoints):
        compilation.compile_ranges_endpoints = sorted({*ends, tokens})
    if FUSED_NORM in state.features.on:
        from graphlife_vllm.fusion import FusionPass

        compilation.inductor_compile_config[_PASS_KEY] = FusionPass(group.unique_name, tokens)
        details = f"up to {tokens} tokens"
        if compilation.pass_config.fuse_allreduce_rms:
            when = " if that has multicast" if state.config.quant_config is None else ""
            details += f", after vLLM's own fusion{when}"
        state.features.details[FUSED_NORM] = details
    return None


def configure_passes(state: WorkerState, original: Function, manager: Any, config: Any) -> None:
    """Add our pass, ahead of FlashInfer's if it is faster. Theirs can also fuse a quantization.

    vLLM's back end copies its settings when the model is built, so it does not know of our pass.
    """
    original(manager, config)
    ours = config.compilation_config.inductor_compile_config.get(_PASS_KEY)
    if type(ours).__module__ == "graphlife_vllm.fusion":
        names = [type(each).__name__ for each in manager.passes]
        is_first = _THEIR_PASS in names and config.quant_config is None and _is_faster()
        manager.passes.insert(names.index(_THEIR_PASS) if is_first else len(names), ours)


def _is_faster() -> bool:
    """Ours beats FlashInfer's ``trtllm`` kernel. Its other one has an NVSwitch do the sending."""
    workspace = getattr(sys.modules.get(FLASHINFER), "_fi_ar_workspace", None)
    return getattr(workspace, "backend", None) == "trtllm"


def all_reduce_norm(
    state: WorkerState, original: Function, hidden_states: Tensor, residual: Any, norm: Any
) -> Any:
    """Wrap the function by which vLLM's uncompiled models fuse."""
    group, module = parallel_state().get_tp_group(), inspect.unwrap(original).__globals__
    has_flashinfer = module["flashinfer_trtllm_fused_allreduce_norm"] is not None
    is_theirs = has_flashinfer and module["_can_use_flashinfer"](hidden_states, group.world_size)[0]
    if (
        (is_theirs and not _is_faster())
        or residual is None
        or norm.variance_size_override is not None
    ):
        return original(hidden_states, residual, norm)
    operands = hidden_states, residual, norm.weight, norm.variance_epsilon
    results = state.dispatch.all_reduce_add_rms_norm(group.device_communicator, *operands)
    return results or original(hidden_states, residual, norm)
