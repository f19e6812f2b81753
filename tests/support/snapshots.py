"""What each release of vLLM and SGLang has at the places that its adapter touches.

    make snapshots                           # every supported release
    make snapshots ARGS="vllm==0.36.0 ..."   # these; or give the paths of wheels

It reads a wheel's source without importing it, so it needs no GPU and none of the engine's
dependencies. A snapshot maps each path to its parameters, or to null if the release lacks it.
"""

import ast
import functools
import importlib
import importlib.metadata
import importlib.util
import json
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from graphlife.engine.hook_points import parameters_of

FORMAT = 1
FOLDER = Path(__file__).with_name("engine-snapshots")

_SRT, _EXECUTOR = "sglang.srt", "sglang.srt.model_executor"
_COMMUNICATORS = "distributed.device_communicators"
_GRAPH_WRAPPER = "_all_instances clear_graphs graph_pool"
ATTRIBUTES = {
    "vllm": {
        "vllm.envs": "VLLM_BATCH_INVARIANT VLLM_USE_BREAKABLE_CUDAGRAPH "
        "VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS",
        "vllm.distributed.parallel_state": "_groups get_world_group get_tp_group get_dcp_group "
        "get_pcp_group get_pp_group",
        "vllm.distributed.parallel_state:GraphCaptureContext": "stream",
        "vllm.distributed.parallel_state:GroupCoordinator": "cpu_group device_group ranks "
        "world_size device_communicator is_last_rank",
        f"vllm.{_COMMUNICATORS}.cuda_communicator:CudaCommunicator": "pynccl_comm all2all_manager",
        f"vllm.{_COMMUNICATORS}.pynccl:PyNcclCommunicator": "available",
        f"vllm.{_COMMUNICATORS}.custom_all_reduce:CustomAllreduce": "disabled",
        f"vllm.{_COMMUNICATORS}.flashinfer_all_reduce": "_fi_ar_workspace _fi_ar_quant_workspace",
        "vllm.config.parallel:ParallelConfig": "data_parallel_size enable_elastic_ep use_ubatching "
        "distributed_executor_backend decode_context_parallel_size",
        "vllm.config.compilation:CompilationConfig": "mode pass_config static_forward_context "
        "cudagraph_mm_encoder",
        "vllm.config.compilation:PassConfig": "fuse_allreduce_rms",
        "vllm.config.device:DeviceConfig": "device_type",
        "vllm.config.model:ModelConfig": "enable_sleep_mode",
        "vllm.config.scheduler:SchedulerConfig": "max_num_seqs",
        "vllm.config.speculative:SpeculativeConfig": "num_speculative_tokens",
        "vllm.forward_context:BatchDescriptor": "num_tokens num_active_loras",
        "vllm.v1.worker.worker_base:WorkerWrapperBase": "vllm_config worker",
        "vllm.v1.worker.gpu_worker:Worker": "device model_runner vllm_config",
        "vllm.v1.worker.gpu.model_runner:GPUModelRunner": "speculator model_state req_states "
        "block_tables get_model lora_config list_loras maybe_remove_all_loras",
        "vllm.v1.worker.gpu.states:RequestState": "req_id_to_index",
        "vllm.v1.worker.gpu.block_table:BlockTables": "block_tables input_block_tables",
        "vllm.v1.worker.gpu.buffer_utils:StagedWriteTensor": "gpu",
        "vllm.v1.worker.gpu_model_runner:GPUModelRunner": "requests input_batch "
        "cudagraph_dispatcher encoder_cudagraph_manager",
        "vllm.v1.cudagraph_dispatcher:CudagraphDispatcher": "keys_initialized",
        "vllm.v1.worker.encoder_cudagraph:EncoderCudaGraphManager": "clear",
        "vllm.v1.engine.core:EngineCore": "vllm_config model_executor",
        "vllm.v1.core.sched.output:SchedulerOutput": "total_num_scheduled_tokens finished_req_ids "
        "preempted_req_ids",
        "vllm.platforms.interface:Platform": "_global_graph_pool",
        "vllm.compilation.caching:VllmSerializableFunction": "example_inputs",
        "vllm.compilation.wrapper": "TorchCompileWithNoGuardsWrapper",
        "vllm.compilation.cuda_graph:CUDAGraphWrapper": _GRAPH_WRAPPER,
        "vllm.compilation.breakable_cudagraph:BreakableCUDAGraphWrapper": _GRAPH_WRAPPER,
        "vllm.v1.worker.gpu.cudagraph_utils": "ModelCudaGraphManager",
        "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager": "use_breakable_cg graphs pool "
        "_graphs_captured",
        "vllm.v1.worker.gpu.cudagraph_utils:BatchExecutionDescriptor": "cg_mode num_tokens "
        "num_active_loras",
        "vllm.v1.worker.gpu.spec_decode.eagle.speculator:EagleSpeculator": (
            "prefill_cudagraph_manager decode_cudagraph_manager"
        ),
        "vllm.model_executor.layers.attention.mla_attention:MLAAttention": "impl num_heads "
        "head_size kv_lora_rank v_head_dim dcp_manager",
        "vllm.model_executor.layers.attention.mla_attention:MLADCPManager": "combine query_gather "
        "_gather_query",
    },
    "sglang": {
        f"{_SRT}.environ:Envs": "SGLANG_MEMORY_SAVER_CUDA_GRAPH",
        f"{_SRT}.distributed.parallel_state": "_groups get_tp_group get_attn_tp_group "
        "get_dcp_group get_pp_group",
        f"{_SRT}.distributed.parallel_state:GroupCoordinator": "cpu_group device_group ranks "
        "world_size pynccl_comm is_first_rank",
        f"{_SRT}.{_COMMUNICATORS}.pynccl:PyNcclCommunicator": "available comm device nccl",
        f"{_SRT}.{_COMMUNICATORS}.pynccl_wrapper:NCCLLibrary": "lib NCCL_CHECK",
        f"{_SRT}.{_COMMUNICATORS}.custom_all_reduce:CustomAllreduce": "disabled",
        f"{_SRT}.{_COMMUNICATORS}.custom_all_reduce_v2:CustomAllReduceV2": "disabled",
        f"{_SRT}.managers.scheduler:Scheduler": "server_args tp_worker last_batch",
        f"{_SRT}.managers.schedule_batch:ScheduleBatch": "forward_mode global_num_tokens "
        "spec_algorithm batch_size extend_num_tokens",
        f"{_EXECUTOR}.input_buffers": "_forward_input_buffer_pool",
        f"{_EXECUTOR}.cuda_graph_config": "check_cuda_graph_backend Phase",
        f"{_EXECUTOR}.runner_utils.pool": "set_global_graph_memory_pool",
        f"{_SRT}.managers.tp_worker:TpModelWorker": "model_runner",
        f"{_SRT}.configs.model_config:ModelConfig": "get_num_attention_heads attention_arch "
        "kv_lora_rank qk_rope_head_dim head_dim v_head_dim",
        f"{_EXECUTOR}.model_runner:ModelRunner": "device dtype gpu_id model_config is_draft_worker "
        "decode_cuda_graph_runner prefill_cuda_graph_runner eager_runner graph_memory_usage model",
        f"{_EXECUTOR}.runner.shape_key:ShapeKey": "size",
        f"{_EXECUTOR}.runner.decode_cuda_graph_runner:DecodeCudaGraphRunner": "model_runner "
        "backend attn_backend stream can_run_graph",
        f"{_EXECUTOR}.runner.prefill_cuda_graph_runner:PrefillCudaGraphRunner": "model_runner "
        "backend can_run_graph",
        f"{_EXECUTOR}.runner_backend.full_cuda_graph_backend:FullCudaGraphBackend": "cleanup",
        f"{_EXECUTOR}.runner_backend.cuda_graph_dedup_mixin:DedupedCudaGraph": "original_graph",
    },
}
"""What the hooks read besides their hook points, by the module or class that has it."""


def releases_of(engine):
    return importlib.import_module(f"graphlife_{engine}.releases")


def hook_point_paths(engine):
    return [path for point in releases_of(engine).ALL_HOOK_POINTS for path in point.paths]


def attribute_paths(engine):
    return [
        f"{holder}{'.' if ':' in holder else ':'}{name}"
        for holder, names in ATTRIBUTES[engine].items()
        for name in names.split()
    ]


def load(engine, release):
    snapshot = json.loads((FOLDER / f"{engine}-{release}.json").read_text())
    if snapshot["format"] != FORMAT:
        raise ValueError(f"{engine} {release} has format {snapshot['format']}: run make snapshots")
    return snapshot


class Source:
    """Finds definitions, through imports and base classes. ``read`` gives a file, or ``None``."""

    def __init__(self, read):
        self._read = read
        self._module = functools.cache(self._parse)

    def find(self, path):
        module, _, dotted = path.partition(":")
        first, *members = dotted.split(".")
        found = self._global(module, first)
        for member in members:
            found = found and self._member(*found, member)
        return found and found[1]

    def _parse(self, module):
        """The package that its relative imports start from, and its statements."""
        stem = module.replace(".", "/")
        for name, package in (
            (f"{stem}.py", module.rpartition(".")[0]),
            (f"{stem}/__init__.py", module),
        ):
            if (text := self._read(name)) is not None:
                return package, list(_statements(ast.parse(text)))
        return module, []

    def _global(self, module, name):
        package, statements = self._module(module)
        for node in statements:
            if name in _names_bound_by(node):
                return module, node
        for node in (node for node in statements if isinstance(node, ast.ImportFrom)):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                if origin == module or (alias.asname or alias.name) not in (name, "*"):
                    continue
                if found := self._global(origin, name if alias.name == "*" else alias.name):
                    return found
        return None

    def _member(self, module, holder, name):
        for node in _statements(holder):
            if name in _names_bound_by(node):
                return module, node
        for node in ast.walk(holder):
            is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_set and ast.unparse(node) == f"self.{name}":
                return module, node
        bases = (self._global(module, ast.unparse(base)) for base in getattr(holder, "bases", ()))
        return next(filter(None, (self._member(*base, name) for base in bases if base)), None)


def _statements(scope):
    for node in scope.body + getattr(scope, "orelse", []):
        yield from _statements(node) if isinstance(node, ast.If | ast.Try) else [node]


def _names_bound_by(node):
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    targets = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", [])
    return [ast.unparse(target) for target in targets]


def _parameters(function):
    if function is None:
        return None
    given = function.args
    every = (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg)
    return " ".join(parameter.arg for parameter in every if parameter)


def take(engine, release, read):
    source = Source(read)
    return {
        "format": FORMAT,
        "engine": engine,
        "release": release,
        "seams": {path: _parameters(source.find(path)) for path in hook_point_paths(engine)},
        "missing_attributes": [path for path in attribute_paths(engine) if not source.find(path)],
    }


def differences(engine):
    """Where the installed release, as imported, is not what its snapshot says."""
    stored = load(engine, releases_of(engine).installed())
    imported = {path: parameters_of(path) for path in hook_point_paths(engine)}
    expected = {path: text and text.split() for path, text in stored["seams"].items()}
    found = {path: names for path, names in imported.items() if names != expected[path]}
    files = importlib.metadata.distribution(engine).locate_file("")
    again = take(engine, stored["release"], functools.partial(_read_in, files))
    return found | {key: value for key, value in again.items() if value != stored[key]}


def _read_in(folder, name):
    return (folder / name).read_bytes() if (folder / name).exists() else None


def write(wheel):
    engine, release = wheel.name.split("-")[:2]
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        snapshot = take(engine, release, lambda name: archive.read(name) if name in names else None)
    path = FOLDER / f"{engine}-{release}.json"
    path.write_text(json.dumps(snapshot, indent=1) + "\n")
    print(path)


def main(wanted):
    supported = (f"{e}=={release}" for e in ATTRIBUTES for release in releases_of(e).TESTED)
    for each in wanted or supported:
        if each.endswith(".whl"):
            write(Path(each))
            continue
        with tempfile.TemporaryDirectory() as folder:
            options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--dest={folder}"]
            subprocess.run([sys.executable, "-m", "pip", "download", *options, each], check=True)
            write(*Path(folder).glob("*.whl"))


if __name__ == "__main__":
    main(sys.argv[1:])
