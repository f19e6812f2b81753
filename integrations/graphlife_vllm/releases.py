"""Every place in vLLM that the adapter touches. What differs between releases is only here."""

import functools
import importlib.metadata
from typing import Any

from packaging.version import Version

from graphlife.adapters import Seam
from graphlife.adapters.features import (
    ALL_REDUCE,
    CAPTURE,
    CUSTOM_ALL_REDUCE,
    DCP,
    PROFILING,
    SHUTDOWN,
    SLEEP,
)

NEW = "0.35.0"
TESTED = ("0.26.0", NEW)

V1_CAPTURE = "V1 capture"
WORKSPACE = "workspace"

SLEEP_TAGS = ("weights", "kv_cache")
"""What ``sleep()`` pauses, by the names that ``wake_up()`` takes."""

_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_V2 = "vllm.v1.worker.gpu.model_runner:GPUModelRunner"
_V1 = "vllm.v1.worker.gpu_model_runner:GPUModelRunner"
_COMMUNICATORS = "vllm.distributed.device_communicators"
_CUDA = f"{_COMMUNICATORS}.cuda_communicator:CudaCommunicator"
_COMBINE = "cp_attn_out cp_attn_lse cp_group ctx return_lse is_lse_base_on_e"

ENTRY = Seam("start", "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device")


@functools.cache
def installed() -> str:
    return importlib.metadata.version("vllm")


@functools.cache
def seams(release: str) -> dict[str, Seam]:
    """By the name of their hook, if they have one. An untested release is taken for the last."""
    is_new = _is_new(release)
    ops = "vllm.v1.attention.ops"
    scattering, exchanging = ("dcp", "dcp") if is_new else ("common", "dcp_alltoall")
    common = {
        "load_model": Seam(CAPTURE, f"{_WORKER}.load_model"),
        "capture_model": Seam(CAPTURE, f"{_V2}.capture_model"),
        "capture_manager": Seam(
            CAPTURE,
            "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager.capture",
            "self create_forward_fn",
        ),
        "abort_nccl": Seam(CAPTURE, f"{_COMMUNICATORS}.pynccl:PyNcclCommunicator.destroy"),
        "profile": Seam(PROFILING, f"{_V2}.profile_cudagraph_memory"),
        "custom_capture": Seam(
            CUSTOM_ALL_REDUCE, f"{_COMMUNICATORS}.custom_all_reduce:CustomAllreduce.capture"
        ),
        "workspace": Seam(
            WORKSPACE,
            "vllm.v1.worker.workspace:WorkspaceManager._ensure_workspace_size",
            "self required_bytes",
        ),
        "sleep": Seam(SLEEP, f"{_WORKER}.sleep"),
        "wake_up": Seam(SLEEP, f"{_WORKER}.wake_up", "self tags"),
        "shutdown": Seam(SHUTDOWN, f"{_WORKER}.shutdown"),
        "all_reduce": Seam(ALL_REDUCE, f"{_CUDA}.all_reduce", "self input_"),
        "all_gather": Seam(DCP, f"{_CUDA}.all_gather", "self input_ dim"),
        "combine": Seam(DCP, f"{ops}.{scattering}:cp_lse_ag_out_rs", _COMBINE),
        "combine_a2a": Seam(DCP, f"{ops}.{exchanging}:dcp_a2a_lse_reduce", _COMBINE),
    }
    if is_new:
        mask = Seam(DCP, f"{ops}.dcp:mask_dcp_empty_shards_", "lse seq_lens query_start_loc")
        return common | {"discard": Seam(SLEEP, f"{_WORKER}.discard", "self tags"), "mask": mask}
    return common | {
        "v1_capture_model": Seam(V1_CAPTURE, f"{_V1}.capture_model"),
        "v1_dummy_run": Seam(V1_CAPTURE, f"{_V1}._dummy_run"),
        "v1_profile": Seam(V1_CAPTURE, f"{_V1}.profile_cudagraph_memory"),
    }


def all_seams() -> list[Seam]:
    return [ENTRY, *seams(installed()).values()]


def pauses_nccl_buffers(config: Any) -> bool:
    """A new release may pause the graph pool, and always the workspace, from which MoE sends."""
    return _is_new(installed()) and getattr(config.model_config, "enable_sleep_mode", False)


def _is_new(release: str) -> bool:
    return Version(release).release >= Version(NEW).release
