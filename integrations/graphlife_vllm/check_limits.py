"""Decides which owners' graphs can be checked against eager, and tells the boot line."""

from typing import Any

from graphlife.engine.features import CHECK, first_reason
from graphlife_vllm.rank import WorkerState, envs

_KNOWN_DRAFTS = ("EagleSpeculator", "MTPSpeculator")
_KNOWN_LAYERS = {"Attention", "MLAAttention"}


def enable(state: WorkerState) -> None:
    """Every reason comes from the configuration or the model's classes, so all ranks agree."""
    if CHECK not in state.features.on:
        return
    runner = state.worker().model_runner
    if reason := obstacle(state.config, runner):
        state.features.switch_off(CHECK, reason)
        return
    drafts, left_out = _drafts(runner.speculator)
    state.checked_owners = {"target", *drafts}
    compilation = state.config.compilation_config
    if compilation.cudagraph_mode.mixed_mode().name == "FULL":
        left_out.append("steps with a longer query than their graph was captured with")
    if runner.supports_mm_inputs:
        left_out.append("steps with a prompt, which may have images")
    if compilation.cudagraph_mm_encoder:
        left_out.append("the encoder's graphs")
    if left_out:
        state.features.details[CHECK] = f"but not {' or '.join(left_out)}"


def obstacle(config: Any, runner: Any) -> str | None:
    """Return why the runner cannot run a step besides the live ones."""
    if hasattr(runner, "cudagraph_dispatcher"):
        return "it needs the V2 model runner. Set VLLM_USE_V2_MODEL_RUNNER=1"
    parallel, model_state = config.parallel_config, type(runner.model_state).__name__
    layers = config.compilation_config.static_forward_context.values()
    caches = sorted({type(layer).__name__ for layer in layers if _has_other_cache(layer)})
    obstacles = {
        "a pipeline stage cannot wait for its device between two transfers": (
            parallel.pipeline_parallel_size > 1
        ),
        "other data-parallel engines take part in a step": (
            parallel.data_parallel_size > 1 or parallel.enable_elastic_ep
        ),
        "prefill context parallelism gives each rank other rows": (
            parallel.prefill_context_parallel_size > 1
        ),
        "micro-batches run on several threads": parallel.use_ubatching,
        "a second run would count the experts' load twice": parallel.enable_eplb,
        "a KV connector acts in the forward pass": config.kv_transfer_config is not None,
        "offloaded weights are fetched during a step": (
            config.offload_config.prefetch.offload_group_size > 0
        ),
        "LoRA's kernels do not always give the same sums": config.lora_config is not None,
        "fast prefill does not compute every row": config.cache_config.kv_sharing_fast_prefill,
        "with adaptive verification only the device knows the real rows": (
            getattr(config.speculative_config, "enable_adaptive_verification", False)
        ),
        "VLLM_GPU_SYNC_CHECK forbids waiting for the device": envs().VLLM_GPU_SYNC_CHECK,
        f"a second run might change the state in {', '.join(caches)}": caches,
        f"a second run might change the state in {model_state}": model_state != "DefaultModelState",
    }
    return first_reason(obstacles)


def is_known_draft(speculator: Any) -> bool:
    return type(speculator).__name__ in _KNOWN_DRAFTS


def _has_other_cache(layer: Any) -> bool:
    """Keys and values may be written twice. Mamba's state, or a compressor's, may not."""
    classes = {kind.__name__ for kind in type(layer).__mro__}
    return "AttentionLayerBase" in classes and not classes & _KNOWN_LAYERS


def _drafts(speculator: Any) -> tuple[list[str], list[str]]:
    """Return the owners that are checked, and words for what is not."""
    if speculator is None:
        return [], []
    if not is_known_draft(speculator):
        return [], [f"the graphs of {type(speculator).__name__}"]
    if getattr(speculator, "draft_watermarker", None) is not None:
        return [], ["the graphs of a draft that watermarks"]
    # From 0.28 to 0.31, a graph of all later steps advances metadata that we cannot restore.
    can_fuse = hasattr(speculator, "_generate_fused_drafts")
    if can_fuse and not hasattr(speculator, "_update_draft_decode_metadata"):
        return ["draft-prefill"], ["the draft's later steps"]
    return ["draft-prefill", "draft-decode"], []
