"""Every place in SGLang that the adapter touches. What differs between releases is only here."""

import contextlib
import functools
import importlib
import importlib.metadata
from typing import Any

from graphlife.engine import Seam
from graphlife.engine.features import (
    ALL_REDUCE,
    CAPTURE,
    CUSTOM_ALL_REDUCE,
    DCP,
    RECAPTURE,
    SHUTDOWN,
    SLEEP,
)

TESTED = ("0.5.17", "0.5.18", "0.5.19", "0.5.20", "0.5.21", "0.5.22", "0.5.23", "1.0.1")

AUTOTUNING = "autotuning"
DEDUP = "graph dedup"

DECODE_PHASES = ("decode", "target_verify", "draft_decode")
"""Under which a model runner notes the memory of its decode graphs."""

_SCHEDULER = "sglang.srt.managers.scheduler:Scheduler"
_EXECUTOR = "sglang.srt.model_executor"
_GROUP = "sglang.srt.distributed.parallel_state:GroupCoordinator"
_CUSTOM = "sglang.srt.distributed.device_communicators.custom_all_reduce"
_SAVER = "sglang.srt.utils.torch_memory_saver_adapter:_TorchMemorySaverAdapterReal"
_DCP = "sglang.srt.layers.dcp.comm"
_AUTOTUNE = f"{_EXECUTOR}.runner.flashinfer_autotune"
_DEDUP = f"{_EXECUTOR}.runner_backend.cuda_graph_dedup_mixin:DedupedCudaGraphRegistry"
_PARTIALS = "cp_attn_out cp_attn_lse cp_group"

ENTRIES = {
    "launch": Seam("launch", "sglang.srt.server_args:ServerArgs.check_server_args"),
    "start": Seam("start", f"{_SCHEDULER}.init_tp_model_worker"),
}
"""What is hooked as the plugin loads. The rest waits for a scheduler, and so for other plugins."""

RESOLVED_VIEW = Seam(
    "start",
    "sglang.srt.arg_groups.model_override_base:resolved_view",
    "server_args",
    is_optional=True,
)
"""A release that has it keeps the options that it resolves apart from those that it was given."""


def _runner(module: str, name: str) -> Seam:
    return Seam(CAPTURE, f"{_EXECUTOR}.runner.{module}_cuda_graph_runner:{name}.capture")


def _backend(module: str, name: str) -> Seam:
    path = f"{_EXECUTOR}.runner_backend.{module}_cuda_graph_backend:{name}.capture_one"
    return Seam(CAPTURE, path, "self shape_key forward_fn")


SEAMS = {
    "boot": Seam(CAPTURE, f"{_SCHEDULER}.init_all_cuda_graphs"),
    "decode": _runner("decode", "DecodeCudaGraphRunner"),
    "prefill": _runner("prefill", "PrefillCudaGraphRunner"),
    "full": _backend("full", "FullCudaGraphBackend"),
    "breakable": _backend("breakable", "BreakableCudaGraphBackend"),
    "piecewise": _backend("tc_piecewise", "TcPiecewiseCudaGraphBackend"),
    "barrier": Seam(CAPTURE, f"{_GROUP}.barrier"),
    "autotune": Seam(AUTOTUNING, f"{_AUTOTUNE}:flashinfer_autotune_context", "model_runner"),
    "autotune_v2": Seam(AUTOTUNING, f"{_AUTOTUNE}:_managed_autotune_v2", "", is_optional=True),
    "dedup": Seam(DEDUP, f"{_DEDUP}.register", "self captured_graph"),
    "replay_deduped": Seam(DEDUP, f"{_DEDUP}.replay", "self graph"),
    "recapture": Seam(RECAPTURE, f"{_EXECUTOR}.model_runner:ModelRunner.init_decode_cuda_graph"),
    "graph_capture": Seam(
        RECAPTURE, f"{_GROUP}.graph_capture", "self graph_capture_context stream"
    ),
    "attention": Seam(
        RECAPTURE,
        "sglang.srt.layers.attention.base_attn_backend:AttentionBackend.init_cuda_graph_state",
    ),
    "free_memory": Seam(RECAPTURE, "sglang.srt.utils:get_available_gpu_memory", "device gpu_id"),
    "custom": Seam(CUSTOM_ALL_REDUCE, f"{_CUSTOM}:CustomAllreduce.capture"),
    "custom_v2": Seam(CUSTOM_ALL_REDUCE, f"{_CUSTOM}_v2:CustomAllReduceV2.capture"),
    "pause": Seam(SLEEP, f"{_SAVER}.pause", "self tag"),
    "resume": Seam(SLEEP, f"{_SAVER}.resume", "self tag"),
    "shutdown": Seam(SHUTDOWN, f"{_SCHEDULER}.release_host_resources"),
    "all_reduce": Seam(ALL_REDUCE, f"{_GROUP}.all_reduce", "self input_"),
    "compiled_all_reduce": Seam(ALL_REDUCE, f"{_GROUP}._all_reduce_out_place", "self input_"),
    "all_gather": Seam(DCP, f"{_GROUP}.all_gather", "self input_ dim output_tensor_list"),
    "gather_mla": Seam(DCP, f"{_DCP}:all_gather_q_for_mla_decode", "q_nope_out q_pe"),
    "merge_mha": Seam(DCP, f"{_DCP}:cp_lse_ag_out_rs_mha", f"{_PARTIALS} return_lse"),
    "merge_mla": Seam(DCP, f"{_DCP}:cp_lse_ag_out_rs_mla", f"{_PARTIALS} ctx is_lse_base_on_e"),
    "merge_a2a": Seam(DCP, f"{_DCP}:dcp_a2a_lse_reduce", f"{_PARTIALS} is_lse_base_on_e"),
}
"""By the name of their hook, if they have one."""


def all_seams() -> list[Seam]:
    return [*ENTRIES.values(), RESOLVED_VIEW, *SEAMS.values()]


@functools.cache
def installed() -> str:
    return importlib.metadata.version("sglang")


@functools.cache
def module(name: str) -> Any:
    return importlib.import_module(f"sglang.srt.{name}")


def option(server_args: Any, name: str) -> Any:
    """Its value once SGLang has resolved it; ``None`` if this release has no such option."""
    if RESOLVED_VIEW.place():
        server_args = RESOLVED_VIEW.find()(server_args)
    return getattr(server_args, name, None)


def has_pausable_pool(server_args: Any) -> bool:
    covers_graphs = module("environ").envs.SGLANG_MEMORY_SAVER_CUDA_GRAPH.get()
    return bool(option(server_args, "enable_memory_saver") and covers_graphs)


def pool_not_lent() -> Any:
    """Eager code may borrow the graph pool's free space, which ends with its graphs."""
    pool = module("model_executor.runner_utils.pool")
    return getattr(pool, "graph_pool_capture_scope", contextlib.nullcontext)()


def serve_with(model_runner: Any, runner: Any) -> None:
    """Make ``runner`` the one for decode batches. With ``None`` they run eagerly."""
    model_runner.decode_cuda_graph_runner = runner
    if hasattr(model_runner, "decode_cuda_graph_captured"):
        model_runner.decode_cuda_graph_captured = runner is not None
        model_runner.decode_cuda_graph_capture_bs = list(getattr(runner, "capture_bs", ()))
