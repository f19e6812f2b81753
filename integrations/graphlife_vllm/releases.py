"""The tested vLLM releases, and the table of the functions that the adapter wraps or calls."""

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
    METRICS,
    OUTPUT_CHECK,
    PROFILING,
    SHUTDOWN,
    SLEEP,
    STEPS,
    UPDATES,
)
from graphlife.engine.hook_points import HookPoint, Wrapper
from graphlife_vllm import (
    by_size,
    capture,
    checks,
    dispatch,
    fused_norm,
    lifecycle,
    recapture,
    serving,
    steps,
)
from graphlife_vllm.rank import for_active_worker

TESTED = (
    *("0.26.0", "0.27.0", "0.27.1", "0.28.0", "0.29.0", "0.30.0"),
    *("0.31.0", "0.32.0", "0.33.0", "0.34.0", "0.35.0", "0.36.0"),
)
installed = functools.partial(importlib.metadata.version, "vllm")

ENCODER = "encoder graphs"

_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_RUNNER = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"
_MANAGER = "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager"
_DRAFT = "vllm.v1.worker.gpu.spec_decode.{}.cudagraph_utils:SpeculatorCudaGraphManager.capture"
_MODEL_STATE = "vllm.v1.worker.gpu.model_states.default:DefaultModelState"
_ENCODER = "vllm.v1.worker.encoder_cudagraph:EncoderCudaGraphManager"
_BREAKABLE = "vllm.compilation.breakable_cudagraph:BreakableCUDAGraphCapture"
_WORKSPACE = "vllm.v1.worker.workspace"
_SCRATCH = f"{_WORKSPACE}:WorkspaceManager"
_COMMS = "vllm.distributed.device_communicators"
_CUDA = f"{_COMMS}.cuda_communicator:CudaCommunicator"
_CUSTOM = f"{_COMMS}.custom_all_reduce:CustomAllreduce"
_COMPILED = "vllm.compilation.caching:VllmSerializableFunction"
_GROUP = "vllm.distributed.parallel_state:GroupCoordinator"
_COMBINE = "cp_attn_out cp_attn_lse cp_group ctx return_lse is_lse_base_on_e"


def _v1(method: str, wrapper: Wrapper, parameters: str = "self") -> HookPoint:
    """Return a method of the V1 runner, which is gone from 0.34."""
    path = f"vllm.v1.worker.gpu_model_runner:GPUModelRunner.{method}"
    return HookPoint("V1 capture", path, wrapper, parameters, is_optional=True)


def _output(path: str) -> HookPoint:
    """Return a function of the V2 runner's that returns a step's result on the host."""
    return HookPoint(OUTPUT_CHECK, f"vllm.v1.worker.gpu.async_utils:{path}", steps.check_output)


def _v1_output(path: str) -> HookPoint:
    path = f"vllm.v1.worker.gpu_model_runner:{path}"
    return HookPoint(OUTPUT_CHECK, path, steps.check_output, is_optional=True)


def _dcp(name: str, older: str, wrapper: Any, parameters: str, optional: bool = False) -> HookPoint:
    """Return a function that is in ``ops.dcp`` from 0.29, and in the module ``older`` before."""
    new, old = (f"vllm.v1.attention.ops.{module}:{name}" for module in ("dcp", older))
    return HookPoint(DCP, new, wrapper, parameters, (old,), optional)


_MASK = _dcp(  # from 0.28
    "mask_dcp_empty_shards_", "common", None, "lse seq_lens query_start_loc", optional=True
)
_guard = for_active_worker(wrappers.custom_all_reduce_capture)
_all_reduce = for_active_worker(wrappers.all_reduce)
_all_gather = for_active_worker(wrappers.all_gather)
_find_mask = functools.cache(_MASK.find)
_combine = for_active_worker(functools.partial(dispatch.combine, _find_mask))

ENTRY = HookPoint("start", "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device")
"""`plugin` wraps it as it loads, and installs the table when a GPU worker calls it."""

HOOK_POINTS = {
    "load_model": HookPoint(CAPTURE, f"{_WORKER}.load_model", lifecycle.load_model),
    "warm_up": HookPoint(CAPTURE, f"{_WORKER}.compile_or_warm_up_model", lifecycle.warm_up),
    "capture_model": HookPoint(CAPTURE, f"{_RUNNER}.capture_model", capture.capture_model),
    "capture_manager": HookPoint(
        CAPTURE, f"{_MANAGER}.capture", capture.capture_manager, "self create_forward_fn"
    ),
    "abort_nccl": HookPoint(CAPTURE, f"{_COMMS}.pynccl:PyNcclCommunicator.destroy"),
    "v1_capture_model": _v1("capture_model", capture.v1_capture_model),
    "v1_capture_one": _v1(
        "_warmup_and_capture", capture.v1_capture_one, "self desc cudagraph_runtime_mode"
    ),
    "v1_dummy_run": _v1("_dummy_run", capture.v1_dummy_run),
    "v1_profile": _v1("profile_cudagraph_memory", capture.v1_profile),
    "capture_encoder": HookPoint(ENCODER, f"{_ENCODER}.capture", capture.capture_encoder),
    "capture_budget": HookPoint(
        ENCODER,
        f"{_ENCODER}._capture_budget_graph",
        capture.capture_budget,
        "self token_budget path",
    ),
    "end_breakable": HookPoint(
        "breakable graphs", f"{_BREAKABLE}.__exit__", capture.end_breakable, "self exc_type exc tb"
    ),
    "profile": HookPoint(PROFILING, f"{_RUNNER}.profile_cudagraph_memory", capture.profile),
    "custom_capture": HookPoint(AR_GUARD, f"{_CUSTOM}.capture", _guard),
    "workspace": HookPoint(
        "workspace",
        f"{_SCRATCH}._ensure_workspace_size",
        capture.grow_workspace,
        "self required_bytes",
    ),
    "make_workspace": HookPoint(SLEEP, f"{_WORKSPACE}:init_workspace_manager", None, "device"),
    "sleep": HookPoint(SLEEP, f"{_WORKER}.sleep", lifecycle.sleep),
    "discard": HookPoint(  # from 0.31
        SLEEP, f"{_WORKER}.discard", lifecycle.discard, "self tags", is_optional=True
    ),
    "wake_up": HookPoint(SLEEP, f"{_WORKER}.wake_up", lifecycle.wake_up, "self tags"),
    "rpc": HookPoint(  # `plugin` wraps it as it loads
        UPDATES, "vllm.v1.engine.core:EngineCore.collective_rpc", None, "self method timeout"
    ),
    "step": HookPoint(
        UPDATES, f"{_WORKER}.execute_model", steps.execute_model, "self scheduler_output"
    ),
    "dummy_step": HookPoint(UPDATES, f"{_WORKER}.execute_dummy_batch", steps.execute_dummy_batch),
    "graph_capture": HookPoint(
        UPDATES, f"{_GROUP}.graph_capture", recapture.graph_capture, "self graph_capture_context"
    ),
    "compiled": HookPoint(UPDATES, f"{_COMPILED}.__init__", recapture.note_compiled),
    "dummy_run": HookPoint(CHECK, f"{_RUNNER}._dummy_run", checks.dummy_run),
    "inputs": HookPoint(
        CHECK, f"{_MODEL_STATE}.prepare_inputs", checks.note_inputs, "self input_batch"
    ),
    "metadata": HookPoint(
        CHECK,
        "vllm.v1.worker.gpu.attn_utils:build_attn_metadata",
        checks.note_metadata,
        "attn_groups",
    ),
    "capture_draft": HookPoint(
        CHECK,
        _DRAFT.format("autoregressive"),
        checks.capture_draft,
        "self forward_fn",
        older=(_DRAFT.format("target_dependent_ar"),),  # in 0.32 and 0.33
    ),
    "full": HookPoint(CHECK, f"{_MANAGER}.run_fullgraph", checks.check_full, "self desc"),
    "piecewise": HookPoint(
        CHECK, f"{_MANAGER}.run_pw_graph", checks.check_pieces, "self model model_inputs"
    ),
    "count": HookPoint(
        STEPS,
        "vllm.v1.worker.gpu.dp_utils:dispatch_cg_and_sync_dp",
        serving.count_step,
        "cudagraph_manager num_reqs num_tokens",
    ),
    "sample": HookPoint(STEPS, f"{_WORKER}.sample_tokens", serving.end_step),
    "registry": HookPoint(  # `plugin` wraps it as it loads
        METRICS, "vllm.v1.metrics.prometheus:get_prometheus_registry", None, ""
    ),
    "dispatch": HookPoint(BY_SIZE, f"{_MANAGER}.dispatch", by_size.dispatch),
    "unlock": HookPoint(BY_SIZE, f"{_WORKSPACE}:unlock_workspace", None, ""),
    "has_workspace": HookPoint(BY_SIZE, f"{_WORKSPACE}:is_workspace_manager_initialized", None, ""),
    **{  # before the rows of our kernels, which then come first and vote for themselves
        f"vote_{name}": HookPoint(BY_SIZE, f"{_CUDA}.{name}", wrappers.vote_first, "self input_")
        for name in ("all_reduce", "all_gather", "reduce_scatter")
    },
    "output": _output("AsyncOutput.get_output"),
    "pooled_output": _output("AsyncPoolingOutput.get_output"),
    "v1_output": _v1_output("AsyncGPUModelRunnerOutput.get_output"),
    "v1_pooled_output": _v1_output("AsyncGPUPoolingModelRunnerOutput.get_output"),
    "v1_sample": _v1_output("GPUModelRunner.sample_tokens"),  # these two without async scheduling
    "v1_pool": _v1_output("GPUModelRunner._pool"),
    "shutdown": HookPoint(SHUTDOWN, f"{_WORKER}.shutdown", lifecycle.shutdown),
    "all_reduce": HookPoint(ALL_REDUCE, f"{_CUDA}.all_reduce", _all_reduce, "self input_"),
    "all_reduce_norm": HookPoint(
        FUSED_NORM,
        "vllm.models.common.ops.fused_allreduce_rms_norm:fused_allreduce_rms_norm",
        for_active_worker(fused_norm.all_reduce_norm),
        "hidden_states residual norm",
        is_optional=True,  # from 0.27
    ),
    "configure_passes": HookPoint(
        FUSED_NORM,
        "vllm.compilation.passes.pass_manager:PostGradPassManager.configure",
        for_active_worker(fused_norm.configure_passes),
        "self config",
    ),
    "compiler_pass": HookPoint(
        FUSED_NORM,
        "vllm.compilation.passes.inductor_pass:InductorPass.is_applicable_for_range",
        None,
        "self compile_range",
    ),
    "all_gather": HookPoint(DCP, f"{_CUDA}.all_gather", _all_gather, "self input_ dim"),
    "combine": _dcp("cp_lse_ag_out_rs", "common", _combine, _COMBINE),
    "combine_a2a": _dcp("dcp_a2a_lse_reduce", "dcp_alltoall", _combine, _COMBINE),
    "combine_direct": HookPoint(
        DCP,
        "vllm.v1.attention.ops.dcp:MLADCPManager._direct_workspace_combine",
        for_active_worker(functools.partial(dispatch.direct_combine, _find_mask)),
        "self direct_workspace partial_output partial_lse is_lse_base_on_e",
        is_optional=True,  # from 0.29
    ),
    "mask": _MASK,
}
"""Each row has a feature, a function, its wrapper if any, and the parameters that it relies on."""

ALL_HOOK_POINTS = [ENTRY, *HOOK_POINTS.values()]


def pauses_nccl_buffers(config: Any) -> bool:
    """From 0.32, sleep pauses the workspace that MoE sends from, and perhaps the graph pool."""
    is_sleep_mode = getattr(config.model_config, "enable_sleep_mode", False)
    return is_sleep_mode and HOOK_POINTS["make_workspace"].takes("alloc_context")
