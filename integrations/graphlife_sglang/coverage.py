"""Decides which graphs are checked against eager: those whose step can safely run twice."""

import contextlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from graphlife.engine.features import CHECK, FeatureSet
from graphlife_sglang.logits import tolerance_for
from graphlife_sglang.rank import SchedulerState

_RUNNERS = ("DecodeCudaGraphRunner", "PrefillCudaGraphRunner")
SPECULATION = (None, "EAGLE", "EAGLE3", "NEXTN", "STANDALONE")
_PLAIN_POOLS = ("MHATokenToKVPool", "MLATokenToKVPool", "SWAKVPool")
"""A step only writes its own slots in these. Others also keep running state, such as Mamba's."""

_OPTIONS = {
    "ranks exchange tokens": "enable_dp_attention moe_a2a_backend moe_dense_tp_size "
    "enable_attn_tp_input_scattered",
    "a step runs in overlapping parts": "enable_two_batch_overlap enable_single_batch_overlap "
    "enable_pdmux",
    "a step records its experts": "enable_eplb expert_distribution_recorder_mode "
    "enable_return_routed_experts",
    "a step loads or stores KV cache": "enable_hierarchical_cache enable_lmcache enable_flexkv "
    "enable_hisparse",
    "a step moves or offloads weights": "cpu_offload_gb kt_weight_path",
    "a step runs hooks": "forward_hooks kv_canary debug_tensor_dump_output_folder",
    "a batch is prepared either for a graph or for an eager step": "enable_lora",
    "the attention back end changes between steps": "speculative_adaptive",
    "a step is one round of diffusion": "dllm_algorithm",
    "graphs come from disk": "cuda_graph_persistence",
}
"""The options that switch the check off, by the reason."""
_SIZES = {
    "ranks exchange tokens": "attn_dp_size attn_cp_size",
    "a stage changes the tensors that it receives": "pp_size",
    "a step moves or offloads weights": "dwdp_size offload_group_size",
}
"""Those that do so above 1."""


def review_options(features: FeatureSet, option: Callable[[str], Any], model_runner: Any) -> None:
    """Switch the check off, or say what it leaves out, once the model is loaded."""
    if reason := obstacle(option, model_runner):
        features.switch_off(CHECK, reason)
    elif option("speculative_algorithm"):
        _leave_out(features, "the draft's graphs")


def obstacle(option: Callable[[str], Any], model_runner: Any) -> str | None:
    """Return why the scheduler cannot run a step besides the live ones."""
    return _option_obstacle(option) or _model_obstacle(model_runner)


def cache_obstacle(model_runner: Any) -> str | None:
    """Return the reason that only shows once the KV cache is made, if there is one."""
    if getattr(model_runner.req_to_token_pool, "mamba_pool", None) is not None:
        return "a second run would advance the recurrent state"
    pool = type(model_runner.token_to_kv_pool).__name__
    return None if pool in _PLAIN_POOLS else f"a second run may change the state in a {pool}"


def admit(state: SchedulerState, runner: Any) -> None:
    """Note whether the graphs that ``runner`` is about to capture are checked."""
    model_runner = runner.model_runner
    if CHECK not in state.features.on or model_runner.is_draft_worker:
        return
    if reason := cache_obstacle(model_runner):
        state.features.switch_off(CHECK, reason)
    elif type(runner).__name__ not in _RUNNERS:
        _leave_out(state.features, f"the graphs of {type(runner).__name__}")
    else:
        state.tolerances[runner.backend] = tolerance_for(model_runner)


def capturing(
    state: SchedulerState, backend: Any, shape_key: Any
) -> contextlib.AbstractContextManager[None]:
    """Take the graphs inside as one checked step, unless its size has several variants."""
    if backend not in state.tolerances:
        return contextlib.nullcontext()
    if any(value for name, value in vars(shape_key).items() if name != "size"):
        del state.tolerances[backend]
        _leave_out(state.features, "the graphs of a runner that has variants of a size")
        return contextlib.nullcontext()
    return state.checks.capturing(key_of(backend, shape_key.size))


def key_of(backend: Any, size: int) -> Hashable:
    return weakref.ref(backend), size


def _leave_out(features: FeatureSet, what: str) -> None:
    if what not in (said := features.details.get(CHECK, "")):
        features.details[CHECK] = f"{said} or {what}" if said else f"but not {what}"


def _option_obstacle(option: Callable[[str], Any]) -> str | None:
    for table, is_set in ((_OPTIONS, _is_on), (_SIZES, lambda size: (size or 1) > 1)):
        for reason, names in table.items():
            for name in names.split():
                if is_set(option(name)):
                    return f"with --{name.replace('_', '-')}, {reason}"
    if (algorithm := option("speculative_algorithm")) not in SPECULATION:
        return f"graphlife does not know whether a step of {algorithm} can run twice"
    return None


def _is_on(value: object) -> bool:
    return bool(value) and value != "none"


def _model_obstacle(model_runner: Any) -> str | None:
    config, model = model_runner.model_config, model_runner.model
    if not config.is_generation:
        return "the model gives no logits to compare"
    is_prepared = hasattr(model, "prepare_for_forward") or hasattr(model, "prepare_forward_batch")
    if is_prepared or config.is_encoder_decoder or config.use_ngram_embedding:
        return "the model keeps state of its own between steps"
    return None
