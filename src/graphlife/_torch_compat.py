"""torch's private names, and what differs between its releases 2.11 to 2.16."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as _c10d
from torch.distributed import ProcessGroup

# Process groups

Store = _c10d.Store
TCPStore = _c10d.TCPStore
AllgatherOptions = _c10d.AllgatherOptions
AllreduceOptions = _c10d.AllreduceOptions
AllToAllOptions = _c10d.AllToAllOptions

HAS_PRE_HOOKS = hasattr(ProcessGroup, "register_pre_hook")
"""From 2.14. They fire in the dispatcher, so for every back end, and for send and recv too."""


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
