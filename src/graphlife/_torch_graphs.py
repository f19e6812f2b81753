"""torch's private names for CUDA graphs, the caching allocator and storages."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

# CUDA graphs

_Pool = tuple[int, int]

HAS_GRAPH_HOOKS = hasattr(torch.cuda.CUDAGraph, "register_replay_start_hook")
"""From 2.14, a graph has hooks for its capture's end, its replay and its reset."""

RESET_FREES_FAILED_CAPTURE = torch.__version__ >= "2.14.0.dev0"
"""Before, ``reset()`` lets go of the pool only after a ``capture_end`` that succeeded."""

FAILED_END_LEAKS_POOL = torch.__version__ >= "2.12.0.dev0" and not RESET_FREES_FAILED_CAPTURE
"""In between, a ``capture_end`` that has failed may refuse a second try, and keep its pool."""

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


def count_tensors(storage: torch.UntypedStorage) -> int:
    """Return how many tensors use ``storage``, those that only C++ holds included."""
    return torch._C._storage_Use_Count(storage._cdata) - 1  # one is the Python object
