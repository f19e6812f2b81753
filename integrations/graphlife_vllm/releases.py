"""Every place in vLLM that the adapter touches. What differs between releases is only here."""

import functools
import importlib
import importlib.metadata
import sys
from typing import Any

from graphlife.engine import Seam
from graphlife.engine.features import (
    ALL_REDUCE,
    CAPTURE,
    CUSTOM_ALL_REDUCE,
    DCP,
    PROFILING,
    SHUTDOWN,
    SLEEP,
)

TESTED = (
    *("0.26.0", "0.27.0", "0.27.1", "0.28.0", "0.29.0", "0.30.0"),
    *("0.31.0", "0.32.0", "0.33.0", "0.34.0", "0.35.0", "0.36.0"),
)

V1_CAPTURE = "V1 capture"
ENCODER = "encoder graphs"
BREAKABLE = "breakable graphs"
WORKSPACE = "workspace"

SLEEP_TAGS = ("weights", "kv_cache")
"""What ``sleep()`` pauses, by the names that ``wake_up()`` takes."""

_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_V2 = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"
_V1 = "vllm.v1.worker.gpu_model_runner:GPUModelRunner"
_COMMUNICATORS = "vllm.distributed.device_communicators"
_CUDA = f"{_COMMUNICATORS}.cuda_communicator:CudaCommunicator"
_ENCODER = "vllm.v1.worker.encoder_cudagraph:EncoderCudaGraphManager"
_WORKSPACE = "vllm.v1.worker.workspace"
_COMBINE = "cp_attn_out cp_attn_lse cp_group ctx return_lse is_lse_base_on_e"

ENTRY = Seam("start", "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device")


def _dcp(name: str, older_module: str, parameters: str, *, is_optional: bool = False) -> Seam:
    new, old = (f"vllm.v1.attention.ops.{module}:{name}" for module in ("dcp", older_module))
    return Seam(DCP, new, parameters, elsewhere=(old,), is_optional=is_optional)


def _v1(method: str, parameters: str = "self") -> Seam:
    return Seam(V1_CAPTURE, f"{_V1}.{method}", parameters, is_optional=True)


SEAMS = {
    "load_model": Seam(CAPTURE, f"{_WORKER}.load_model"),
    "warm_up": Seam(CAPTURE, f"{_WORKER}.compile_or_warm_up_model"),
    "capture_model": Seam(CAPTURE, f"{_V2}.capture_model"),
    "capture_manager": Seam(
        CAPTURE,
        "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager.capture",
        "self create_forward_fn",
    ),
    "abort_nccl": Seam(CAPTURE, f"{_COMMUNICATORS}.pynccl:PyNcclCommunicator.destroy"),
    "v1_capture_model": _v1("capture_model"),
    "v1_capture_one": _v1("_warmup_and_capture", "self desc cudagraph_runtime_mode"),
    "v1_dummy_run": _v1("_dummy_run"),
    "v1_profile": _v1("profile_cudagraph_memory"),
    "capture_encoder": Seam(ENCODER, f"{_ENCODER}.capture"),
    "capture_budget": Seam(ENCODER, f"{_ENCODER}._capture_budget_graph", "self token_budget path"),
    "end_breakable": Seam(
        BREAKABLE,
        "vllm.compilation.breakable_cudagraph:BreakableCUDAGraphCapture.__exit__",
        "self exc_type exc tb",
    ),
    "profile": Seam(PROFILING, f"{_V2}.profile_cudagraph_memory"),
    "custom_capture": Seam(
        CUSTOM_ALL_REDUCE, f"{_COMMUNICATORS}.custom_all_reduce:CustomAllreduce.capture"
    ),
    "workspace": Seam(
        WORKSPACE, f"{_WORKSPACE}:WorkspaceManager._ensure_workspace_size", "self required_bytes"
    ),
    "make_workspace": Seam(SLEEP, f"{_WORKSPACE}:init_workspace_manager", "device"),
    "sleep": Seam(SLEEP, f"{_WORKER}.sleep"),
    "discard": Seam(SLEEP, f"{_WORKER}.discard", "self tags", is_optional=True),
    "wake_up": Seam(SLEEP, f"{_WORKER}.wake_up", "self tags"),
    "shutdown": Seam(SHUTDOWN, f"{_WORKER}.shutdown"),
    "all_reduce": Seam(ALL_REDUCE, f"{_CUDA}.all_reduce", "self input_"),
    "all_gather": Seam(DCP, f"{_CUDA}.all_gather", "self input_ dim"),
    "combine": _dcp("cp_lse_ag_out_rs", "common", _COMBINE),
    "combine_a2a": _dcp("dcp_a2a_lse_reduce", "dcp_alltoall", _COMBINE),
    "mask": _dcp(
        "mask_dcp_empty_shards_", "common", "lse seq_lens query_start_loc", is_optional=True
    ),
}
"""By the name of their hook, if they have one."""


def all_seams() -> list[Seam]:
    return [ENTRY, *SEAMS.values()]


@functools.cache
def installed() -> str:
    return importlib.metadata.version("vllm")


def pauses_nccl_buffers(config: Any) -> bool:
    """Whether sleep mode pauses the workspace, from which MoE sends, and perhaps the graph pool."""
    is_sleep_mode = getattr(config.model_config, "enable_sleep_mode", False)
    return is_sleep_mode and SEAMS["make_workspace"].takes("alloc_context")


def grace_period(config: Any) -> float | None:
    """Seconds in which a worker must exit before vLLM signals it, if vLLM has started it."""
    if config.parallel_config.distributed_executor_backend != "mp":
        return None
    return float(importlib.import_module("vllm.envs").VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS)


def is_breakable() -> bool:
    """Whether the V1 runner's graphs are."""
    return bool(importlib.import_module("vllm.envs").VLLM_USE_BREAKABLE_CUDAGRAPH)


def flashinfer_workspaces() -> list[tuple[str, object]]:
    """Those of the fused all-reduce and norm, which belong to no group."""
    module = sys.modules.get(f"{_COMMUNICATORS}.flashinfer_all_reduce")
    found = (getattr(module, name, None) for name in ("_fi_ar_workspace", "_fi_ar_quant_workspace"))
    return [(f"flashinfer/{type(each).__name__}", each) for each in found if each is not None]
