"""torch's private names, and what differs between its releases 2.11 to 2.16."""

import contextlib
import ctypes
import functools
import os
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from packaging.version import Version
from torch._C import _distributed_c10d as _c10d
from torch.distributed import ProcessGroup
from torch.utils import _python_dispatch, _pytree


def is_known_release() -> bool:
    return (2, 11) <= Version(torch.__version__).release[:2] <= (2, 16)


# Process groups

Store = _c10d.Store
TCPStore = _c10d.TCPStore
AllgatherOptions = _c10d.AllgatherOptions
AllreduceOptions = _c10d.AllreduceOptions
AllToAllOptions = _c10d.AllToAllOptions

HAS_PRE_HOOKS = hasattr(ProcessGroup, "register_pre_hook")
"""From 2.14. They fire in the dispatcher, so for every back end, and for send and recv too."""

_COLLECTIVES = {  # the pre-hook's names, then ProcessGroup's methods, then the c10d operators
    "all_reduce": (
        "ALLREDUCE ALLREDUCE_COALESCED",
        "allreduce allreduce_coalesced",
        "allreduce_ allreduce_coalesced_",
    ),
    "all_gather": (
        "ALLGATHER ALLGATHER_BASE ALLGATHER_COALESCED ALLGATHER_INTO_TENSOR_COALESCED",
        "allgather allgather_coalesced _allgather_base allgather_into_tensor_coalesced "
        "all_gather_single all_gather_single_coalesced",
        "allgather_ allgather_coalesced_ _allgather_base_ allgather_into_tensor_coalesced_",
    ),
    "reduce_scatter": (
        "REDUCE_SCATTER REDUCE_SCATTER_BASE REDUCE_SCATTER_TENSOR_COALESCED",
        "reduce_scatter _reduce_scatter_base reduce_scatter_tensor_coalesced "
        "reduce_scatter_single reduce_scatter_single_coalesced",
        "reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_",
    ),
    "all_to_all": (
        "ALLTOALL ALLTOALL_BASE",
        "alltoall alltoall_base all_to_all_single",
        "alltoall_ alltoall_base_",
    ),
    "broadcast": ("BROADCAST", "broadcast", "broadcast_"),
    "reduce": ("REDUCE", "reduce", "reduce_"),
    "gather": ("GATHER", "gather gather_single", "gather_ gather_into_tensor_"),
    "scatter": ("SCATTER", "scatter", "scatter_"),
    "barrier": ("BARRIER", "barrier", "barrier"),
}

HOOKED_COLLECTIVES, _METHODS, COLLECTIVE_OPERATORS = (
    {name: operation for operation, row in _COLLECTIVES.items() for name in row[column].split()}
    for column in range(3)
)
COLLECTIVE_METHODS = {name: each for name, each in _METHODS.items() if hasattr(ProcessGroup, name)}
"""These three map each other name of an operation to the one in ``torch.distributed``."""


def unbox_reduce_op(boxed: Any) -> Any:
    """Return the kind of the ``ReduceOp`` that a ``c10d`` operator is given."""
    return dist.ReduceOp.RedOpType(boxed.op())


def process_groups() -> list[ProcessGroup]:
    """Return the groups that torch lists, which it does until their destroy has returned."""
    return list(dist.distributed_c10d._world.pg_map)


def default_group() -> ProcessGroup:
    return dist.distributed_c10d._get_default_group()


def global_ranks(group: ProcessGroup) -> list[int]:
    """Return nothing for a group that torch does not list."""
    return list(dist.distributed_c10d._world.pg_group_ranks.get(group, ()))


def backend_of(group: ProcessGroup, device_type: str) -> Any | None:
    """Return the back end for such tensors, without ``TORCH_DISTRIBUTED_DEBUG``'s wrapper."""
    if (device := torch.device(device_type)) not in group._device_types:
        return None
    backend = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)


def configured_backend(group: ProcessGroup, device_type: str) -> str | None:
    """Return the name under which a listed group's back end for such tensors was asked for."""
    pairs = dist.distributed_c10d._world.pg_backend_config.get(group, "").split(",")
    return dict(pair.partition(":")[::2] for pair in pairs).get(device_type)


def all_gather_single(group: ProcessGroup, *arguments: Any) -> Any:
    """Call ``group.all_gather_single``, which older releases have only under a private name."""
    return group._allgather_base(*arguments)


# NCCL


def _classes(*names: str) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(getattr(_c10d, name) for name in names if hasattr(_c10d, name)))


NCCL2_BACKENDS = _classes("ProcessGroupNCCL2", "ProcessGroupNCCLLazy")
"""``nccl2`` and ``nccl-lazy``, from 2.14."""

NCCL_BACKENDS = _classes("ProcessGroupNCCL", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy")
"""Those and the legacy back end. In 2.16, ``ProcessGroupNCCL`` is another name for ``nccl2``."""


def is_nccl2_the_default() -> bool:
    """Return whether ``backend="nccl"`` makes an ``nccl2`` group."""
    if not NCCL2_BACKENDS or NCCL_BACKENDS == NCCL2_BACKENDS:
        return bool(NCCL2_BACKENDS)
    chosen = os.environ.get("TORCH_DIST_USE_NCCL2")
    return chosen == "1" if torch.__version__ < "2.15.0.dev0" else chosen != "0"


def may_be_connected(backend: Any) -> bool:
    """Return False if an NCCL back end has no communicator yet. ``nccl2`` does not tell."""
    return isinstance(backend, NCCL2_BACKENDS) or bool(backend._is_initialized())


def collective_count(backend: Any) -> int:
    """Return how many collectives the legacy back end has issued, without sends and receives."""
    return int(backend._get_sequence_number_for_group())


def nccl_version() -> tuple[int, ...] | None:
    """Return the release of the NCCL library that is loaded, if torch has one."""
    if not NCCL_BACKENDS:
        return None
    return tuple(NCCL_BACKENDS[0].get_runtime_nccl_version())


@contextlib.contextmanager
def nccl_group() -> Iterator[None]:
    """Run a block between ``ncclGroupStart`` and ``ncclGroupEnd``, which ``nccl2`` lacks."""
    nccl = ctypes.CDLL("libtorch_cuda.so")  # a search from here finds the NCCL that torch uses
    nccl.ncclGroupStart()
    try:
        yield
    finally:
        if status := nccl.ncclGroupEnd():
            raise dist.DistBackendError(f"ncclGroupEnd failed with status {status}")


def gpus_in_use() -> list[int]:
    """Return the GPUs on which this process has a context, and make no new one."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [i for i in range(count) if torch._C._cuda_hasPrimaryContext(i)]  # type: ignore[attr-defined,unused-ignore]


# CUDA graphs

_Pool = tuple[int, int]

HAS_GRAPH_HOOKS = hasattr(torch.cuda.CUDAGraph, "register_replay_start_hook")
"""From 2.14, a graph has hooks for its capture's end, its replay and its reset."""

RESET_FREES_FAILED_CAPTURE = torch.__version__ >= "2.14.0.dev0"
"""Before, ``reset()`` lets go of the pool only after a ``capture_end`` that succeeded."""

FAILED_END_LEAKS_POOL = torch.__version__ >= "2.12.0.dev0" and not RESET_FREES_FAILED_CAPTURE
"""In between, a ``capture_end`` that has failed may refuse a second try, and keep its pool."""

RESET_FREES_SCRATCH = torch.__version__ >= "2.12.0.dev0"
"""Whether a graph's reset frees cuBLAS's scratch for its stream, which other graphs may share."""

HAS_GLOBAL_GENERATOR_MODE = torch.__version__ < "2.12.0.dev0"
"""In 2.11, a capture puts the whole generator in capture mode, until some capture ends."""


def unpatched_graph() -> Any:
    """Return a graph of the base class, whose methods nobody can wrap."""
    return torch._C._CUDAGraph()


def launcher(graph: torch.cuda.CUDAGraph) -> Callable[[torch.cuda.CUDAGraph], None]:
    """Return what replays ``graph``, without torch's wrapper where that does nothing."""
    method = type(graph).replay
    is_torchs = method.__module__ == "torch.cuda.graphs" and not hasattr(method, "__wrapped__")
    is_bare = not HAS_GRAPH_HOOKS and getattr(graph, "_tracker", None) is None
    native: Any = torch._C._CUDAGraph.replay  # pybind11's wrapper, which cannot be hashed
    return getattr(native, "__func__", native) if is_torchs and is_bare else method


def current_raw_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


def spin(cycles: int) -> None:
    """Keep the current stream busy for that many cycles of the GPU's clock."""
    torch.cuda._sleep(cycles)


# The caching allocator


def empty_host_cache() -> None:
    (getattr(torch.accelerator, "empty_host_cache", None) or torch._C._host_emptyCache)()


def retain_pool(index: int, pool: _Pool) -> Callable[[], None] | None:
    """Count as a user of ``pool`` until the result is called. ``None`` if its last has gone."""
    try:
        torch._C._cuda_beginAllocateCurrentThreadToPool(index, pool)
    except RuntimeError:
        return None
    torch._C._cuda_endAllocateToPool(index, pool)
    return functools.partial(release_pool, index, pool)


def release_pool(index: int, pool: _Pool) -> None:
    torch._C._cuda_releasePool(index, pool)


def memory_snapshot(pool: _Pool) -> list[dict[str, Any]]:
    """Return the segments of ``pool``. The default pool's number stands for all."""
    # torch drops a reference to each of these that it does not own (pytorch/pytorch#196366), and
    # so corrupts the heap from the 257th pool on. Where that is mended, this leaks an int a pool.
    for argument in (*pool, False):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(argument))
    segments: list[dict[str, Any]] = torch.cuda.memory_snapshot(pool, include_traces=False)
    return segments


# Storages


def without_torch_function() -> Any:
    """Return a context in which a tensor's properties run no code of its subclass."""
    return torch._C.DisableTorchFunction()


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    """Return a tensor's storage, even if its class overrides ``untyped_storage``."""
    return torch._C.TensorBase.untyped_storage(tensor)


def storage_at(address: int, device: torch.device, nbytes: int) -> torch.UntypedStorage:
    """Return a storage for memory that it does not keep alive."""
    storage: Any = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
    return storage  # type: ignore[no-any-return]


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor of which ``tensor`` is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


storage_use_count = torch._C._storage_Use_Count
"""Takes a storage's handle, which a ``StorageWeakRef`` has as ``cdata``."""


def count_tensors(storage: torch.UntypedStorage) -> int:
    """Return how many tensors use ``storage``, those that only C++ holds included."""
    return storage_use_count(storage._cdata) - 1  # one is the Python object


# Modules, and tensors that wrap others

MODULE_APPLY = torch.nn.Module, "_apply"
SWAP_TENSORS = torch._C, "_swap_tensor_impl"
CLEAR_CUBLAS_SCRATCH = [
    (torch._C, name) for name in ["_cuda_clearCublasWorkspaces"] if hasattr(torch._C, name)
]
"""Empty in a build without CUDA."""

COMPILED_MODULE = "_orig_mod"
"""The attribute under which ``torch.compile`` keeps the module that it was given."""

_REGISTRIES = "_parameters", "_buffers", "_modules"


def members_of(owner: object) -> Iterator[tuple[str, Any]]:
    """Yield a module's own tensors and submodules, or the tensors that a subclass wraps."""
    if isinstance(owner, torch.nn.Module):
        fields = dict(vars(owner))
        yield from (pair for pair in fields.items() if issubclass(type(pair[1]), torch.Tensor))
        for registry in _REGISTRIES:
            members = list(fields.get(registry, {}).items())
            yield from ((name, _uncompiled(member)) for name, member in members)
    elif _python_dispatch.is_traceable_wrapper_subclass(owner):
        yield from ((name, getattr(owner, name)) for name in owner.__tensor_flatten__()[0])


def member_of(owner: object, name: str) -> object:
    """Return one of `members_of`, or None. It runs no property of a module's."""
    if not isinstance(owner, torch.nn.Module):
        return getattr(owner, name, None) if isinstance(owner, torch.Tensor) else None
    fields = vars(owner)
    if issubclass(type(found := fields.get(name)), torch.Tensor):
        return found
    for registry in _REGISTRIES:
        if name in fields.get(registry, ()):
            return _uncompiled(fields[registry][name])
    return None


def _uncompiled(member: object) -> object:
    inner = vars(member).get("_modules") if isinstance(member, torch.nn.Module) else None
    return inner.get(COMPILED_MODULE, member) if isinstance(inner, dict) else member


# torch.compile


def never_compile(code: types.CodeType) -> None:
    """Have Dynamo skip the frames of ``code`` and all that they call. It may still inline it."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


# The dispatcher, through which the CPU device records operators

OpOverload = torch._ops.OpOverload
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten


class DispatchMode(_python_dispatch.TorchDispatchMode):
    def __init__(self) -> None:
        _python_dispatch.TorchDispatchMode.__init__(self)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would import its compiler to do so, which takes seconds


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def run_kernel(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Run the kernel of ``op``. A dispatch mode sees what that calls, but not ``op`` itself."""
    keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
    for leaf in tree_leaves((args, kwargs)):
        if isinstance(leaf, torch.Tensor):
            keys = keys | torch._C._dispatch_keys(leaf)
    kernels = torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect)
    return op.redispatch(keys & kernels, *args, **kwargs)


def finished_work() -> Any:
    """Return what a ``c10d`` operator gives for a collective that is already done."""
    future: torch.futures.Future[None] = torch.futures.Future()
    future.set_result(None)
    return _c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]
