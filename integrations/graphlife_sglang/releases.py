"""The tested SGLang releases, and the table of the functions that the adapter wraps or calls."""

import functools
import importlib.metadata
from typing import Any

from graphlife.engine import wrappers
from graphlife.engine.features import (
    ALL_REDUCE,
    AR_GUARD,
    BY_SIZE,
    CAPTURE,
    CHECK,
    DCP,
    FUSED_NORM,
    OUTPUT_CHECK,
    RECAPTURE,
    SHUTDOWN,
    SLEEP,
    STEPS,
    UPDATES,
)
from graphlife.engine.hook_points import HookPoint, Wrapper
from graphlife_sglang import capture, checks, dispatch, lifecycle, recapture, serving, steps
from graphlife_sglang.rank import for_scheduler, srt

TESTED = ("0.5.17", "0.5.18", "0.5.19", "0.5.20", "0.5.21", "0.5.22", "0.5.23", "1.0.1")
installed = functools.partial(importlib.metadata.version, "sglang")

AUTOTUNING = "autotuning"
DEDUP = "graph dedup"

_ARGS = "sglang.srt.arg_groups.model_override_base"
_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"
_COMPONENTS = "sglang.srt.managers.scheduler_components"
_STREAMER = f"{_COMPONENTS}.output_streamer:SchedulerOutputStreamer"
_HANDOVER = "sglang.srt.disaggregation.utils:MetadataBuffers"  # from a prefill server
_EXECUTOR = "sglang.srt.model_executor"
_MODE = f"{_EXECUTOR}.runner_utils.capture_mode"
_MODEL = f"{_EXECUTOR}.model_runner:ModelRunner"
_ATTENTION = "sglang.srt.layers.attention.base_attn_backend:AttentionBackend"
_GROUP = "sglang.srt.distributed.parallel_state:GroupCoordinator"
_CUSTOM = "sglang.srt.distributed.device_communicators.custom_all_reduce"
_SAVER = "sglang.srt.utils.torch_memory_saver_adapter:_TorchMemorySaverAdapterReal"
_DCP = "sglang.srt.layers.dcp.comm"
_AUTOTUNE = f"{_EXECUTOR}.runner.flashinfer_autotune"
_DEDUP = f"{_EXECUTOR}.runner_backend.cuda_graph_dedup_mixin:DedupedCudaGraphRegistry"

_guard = for_scheduler(wrappers.custom_all_reduce_capture)
_all_reduce = for_scheduler(wrappers.all_reduce)
_all_gather = for_scheduler(wrappers.all_gather)


def _runner(module: str, name: str) -> HookPoint:
    path = f"{_EXECUTOR}.runner.{module}_cuda_graph_runner:{name}.capture"
    return HookPoint(CAPTURE, path, capture.capture)


def _step(feature: str, kind: str, method: str, wrapper: Wrapper) -> HookPoint:
    runner = f"{_EXECUTOR}.runner.{kind.lower()}_cuda_graph_runner:{kind}CudaGraphRunner"
    return HookPoint(feature, f"{runner}.{method}", wrapper, "self forward_batch")


def _backend(mode: str, module: str, name: str) -> HookPoint:
    path = f"{_EXECUTOR}.runner_backend.{module}_cuda_graph_backend:{name}.capture_one"
    wrapper = for_scheduler(functools.partial(capture.capture_one, mode))
    return HookPoint(CAPTURE, path, wrapper, "self shape_key forward_fn")


def _update(name: str, *, is_optional: bool = False) -> HookPoint:
    path = f"{_COMPONENTS}.weight_updater:SchedulerWeightUpdaterManager.{name}"
    return HookPoint(UPDATES, path, steps.announce, is_optional=is_optional)


def _fusion(name: str, wrapper: Wrapper, more: str) -> HookPoint:
    path = f"sglang.srt.layers.layer_boundary.fusions.allreduce:{name}"
    return HookPoint(FUSED_NORM, path, wrapper, f"plan {more}", is_optional=True)


def _merge(name: str, wrapper: Wrapper, more: str) -> HookPoint:
    return HookPoint(DCP, f"{_DCP}:{name}", wrapper, f"cp_attn_out cp_attn_lse cp_group {more}")


ENTRIES = {
    "launch": HookPoint("launch", "sglang.srt.server_args:ServerArgs.check_server_args"),
    "start": HookPoint("start", f"{_SCHEDULER}.init_tp_model_worker"),
}
"""`plugin` wraps these as it loads. The table waits for a scheduler, and so for other plugins."""

RESOLVED_VIEW = HookPoint("start", f"{_ARGS}:resolved_view", None, "server_args", is_optional=True)
"""From 0.5.19, SGLang keeps the options that it resolves apart from those that it was given."""

HOOK_POINTS = {
    "boot": HookPoint(CAPTURE, f"{_SCHEDULER}.init_all_cuda_graphs", capture.boot),
    "decode": _runner("decode", "DecodeCudaGraphRunner"),
    "prefill": _runner("prefill", "PrefillCudaGraphRunner"),
    "full": _backend("full", "full", "FullCudaGraphBackend"),
    "breakable": _backend("breakable", "breakable", "BreakableCudaGraphBackend"),
    "piecewise": _backend("piecewise", "tc_piecewise", "TcPiecewiseCudaGraphBackend"),
    "barrier": HookPoint(CAPTURE, f"{_GROUP}.barrier", capture.barrier),
    "decode_step": _step(CHECK, "Decode", "execute", checks.check_if_due),
    "prefill_step": _step(CHECK, "Prefill", "execute", checks.check_if_due),
    "can_decode": _step(CHECK, "Decode", "can_run_graph", checks.refuse_retired),
    "can_prefill": _step(CHECK, "Prefill", "can_run_graph", checks.refuse_retired),
    # After the rows of the check, whose replays are no steps.
    "count_decode": _step(STEPS, "Decode", "execute", serving.count_replay),
    "count_prefill": _step(STEPS, "Prefill", "execute", serving.count_replay),
    "count_eager": HookPoint(
        STEPS,
        f"{_EXECUTOR}.runner.eager_runner:EagerRunner.execute",
        serving.count_eager,
        "self forward_batch",
    ),
    "event_loop": HookPoint(STEPS, f"{_SCHEDULER}.run_event_loop", serving.event_loop),
    "autotune": HookPoint(
        AUTOTUNING, f"{_AUTOTUNE}:flashinfer_autotune_context", capture.autotune, "model_runner"
    ),
    "autotune_v2": HookPoint(  # from 1.0
        AUTOTUNING, f"{_AUTOTUNE}:_managed_autotune_v2", capture.autotune_v2, "", is_optional=True
    ),
    "dedup": HookPoint(DEDUP, f"{_DEDUP}.register", capture.dedup, "self captured_graph"),
    "replay_deduped": HookPoint(DEDUP, f"{_DEDUP}.replay", capture.replay_deduped, "self graph"),
    "recapture": HookPoint(RECAPTURE, f"{_MODEL}.init_decode_cuda_graph", recapture.recapture),
    "graph_capture": HookPoint(
        RECAPTURE,
        f"{_GROUP}.graph_capture",
        recapture.graph_capture,
        "self graph_capture_context stream",
    ),
    "attention": HookPoint(RECAPTURE, f"{_ATTENTION}.init_cuda_graph_state"),
    "free_memory": HookPoint(
        RECAPTURE, "sglang.srt.utils:get_available_gpu_memory", parameters="device gpu_id"
    ),
    "from_disk": _update("update_weights_from_disk"),
    "from_tensor": _update("update_weights_from_tensor"),
    "from_distributed": _update("update_weights_from_distributed"),
    "from_ipc": _update("update_weights_from_ipc"),
    "from_plugin": _update("plugin_weight_update", is_optional=True),
    "begin_update": _update("begin_weight_update", is_optional=True),
    "end_update": _update("end_weight_update", is_optional=True),
    "rpc": HookPoint(UPDATES, f"{_SCHEDULER}.handle_rpc_request", steps.announce, ""),
    "step": HookPoint(
        UPDATES, f"{_SCHEDULER}.run_batch", steps.run_batch, "self batch pp_proxy_tensors"
    ),
    "capture_mode": HookPoint(BY_SIZE, f"{_MODE}:model_capture_mode", None, ""),
    "is_capture_mode": HookPoint(BY_SIZE, f"{_MODE}:get_is_capture_mode", None, ""),
    **{  # before the rows of our kernels, which then come first and vote for themselves
        f"vote_{name}": HookPoint(BY_SIZE, f"{_GROUP}.{name}", wrappers.vote_first)
        for name in ("all_reduce", "all_gather", "all_gather_into_tensor", "reduce_scatter_tensor")
    },
    "tokens": HookPoint(OUTPUT_CHECK, f"{_STREAMER}._stream_output_generation", steps.check_output),
    "embeddings": HookPoint(
        OUTPUT_CHECK, f"{_STREAMER}._stream_output_embedding", steps.check_output
    ),
    "first_token": HookPoint(OUTPUT_CHECK, f"{_HANDOVER}.set_buf", steps.check_output),
    "custom": HookPoint(AR_GUARD, f"{_CUSTOM}:CustomAllreduce.capture", _guard),
    "custom_v2": HookPoint(AR_GUARD, f"{_CUSTOM}_v2:CustomAllReduceV2.capture", _guard),
    "pause": HookPoint(SLEEP, f"{_SAVER}.pause", lifecycle.pause, "self tag"),
    "resume": HookPoint(SLEEP, f"{_SAVER}.resume", lifecycle.resume, "self tag"),
    "shutdown": HookPoint(SHUTDOWN, f"{_SCHEDULER}.release_host_resources", lifecycle.shutdown),
    "all_reduce": HookPoint(ALL_REDUCE, f"{_GROUP}.all_reduce", _all_reduce, "self input_"),
    "compiled_all_reduce": HookPoint(
        ALL_REDUCE, f"{_GROUP}._all_reduce_out_place", _all_reduce, "self input_"
    ),
    "before_attention": _fusion(
        "fused_attn_input",
        dispatch.before_attention,
        "owed residual forward_batch post_residual_addition",
    ),
    "before_mlp": _fusion(
        "fused_ffn_input", dispatch.before_mlp, "hidden_states residual forward_batch"
    ),
    "all_gather": HookPoint(
        DCP, f"{_GROUP}.all_gather", _all_gather, "self input_ dim output_tensor_list"
    ),
    "gather_mla": HookPoint(
        DCP, f"{_DCP}:all_gather_q_for_mla_decode", dispatch.gather_mla, "q_nope_out q_pe"
    ),
    "merge_mha": _merge("cp_lse_ag_out_rs_mha", dispatch.merge_mha, "return_lse"),
    "merge_mla": _merge("cp_lse_ag_out_rs_mla", dispatch.merge_mla, "ctx is_lse_base_on_e"),
    "merge_a2a": _merge("dcp_a2a_lse_reduce", dispatch.merge_a2a, "is_lse_base_on_e"),
}
"""Each row has a feature, a function, its wrapper if any, and the parameters that it relies on."""

ALL_HOOK_POINTS = [*ENTRIES.values(), RESOLVED_VIEW, *HOOK_POINTS.values()]


def option(server_args: Any, name: str) -> Any:
    """Return its value as SGLang has resolved it, or None if this release has no such option."""
    if RESOLVED_VIEW.locate():
        server_args = RESOLVED_VIEW.find()(server_args)
    return getattr(server_args, name, None)


def has_pausable_pool(server_args: Any) -> bool:
    covers_graphs = srt("environ").envs.SGLANG_MEMORY_SAVER_CUDA_GRAPH.get()
    return bool(option(server_args, "enable_memory_saver") and covers_graphs)
