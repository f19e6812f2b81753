"""Finds torch's NCCL process groups, and records in the ledger which graphs use them."""

import weakref
from typing import Any

import attrs
from torch.distributed import ProcessGroup

from graphlife import _torch_compat
from graphlife.core import events, keepalive
from graphlife.core.graph import GraphRecord, live_graphs
from graphlife.core.ledger import ResourceInfo
from graphlife.core.scope import Scope
from graphlife.nccl import variables

OFF_FOR_UNKNOWN_BACKENDS = (
    "graphs are not released before such a group is destroyed, a hung one is not aborted, "
    "and suspend() does not know what it registers"
)
_UNNAMED = "NCCL outside torch.distributed"
_NEVER_CAPTURED = ("gloo", "fake")


@attrs.frozen(eq=False)
class GroupUse:
    """The collectives in one graph. It is attached to that graph's record.

    Attributes:
        groups: Empty if the graph has NCCL's kernels from a communicator that is not torch's.
        registered_by: NCCL's registration variables that were on at the capture.
        arguments: The addresses that its NCCL kernels were passed, or None if that is unknown.
    """

    groups: weakref.WeakSet[ProcessGroup]
    registered_by: tuple[str, ...]
    arguments: set[int] | None


_backends: weakref.WeakKeyDictionary[ProcessGroup, Any] = weakref.WeakKeyDictionary()
_warned_of: set[str] = set()


def graphs_with_collectives() -> list[GraphRecord]:
    return [record for record in live_graphs() if GroupUse in record.attached]


def describe(group: ProcessGroup) -> str:
    ranks = _torch_compat.global_ranks(group)
    return f"group {group.group_name!r} of ranks {ranks}" if ranks else "a process group"


def nccl_backends() -> dict[ProcessGroup, Any]:
    """Return the NCCL groups that torch lists, each with its back end."""
    found = {}
    for group in _torch_compat.process_groups():
        try:
            backend = _backends[group]
        except KeyError:
            backend = _backends[group] = _find_nccl_backend(group)
        if backend is not None:
            found[group] = backend
    return found


def unknown_backends() -> list[str]:
    """Return the names of the CUDA back ends in use that graphlife does not support."""
    known = nccl_backends()
    others = (group for group in _torch_compat.process_groups() if group not in known)
    names = {_torch_compat.configured_backend(group, "cuda") for group in others}
    return sorted(name for name in names if name and name not in _NEVER_CAPTURED)


def is_nccl2(backend: object) -> bool:
    """Return whether it is ``nccl2``, which registers all of torch's pools, even graphs' pools."""
    return isinstance(backend, _torch_compat.NCCL2_BACKENDS)


def record_use(
    scope: Scope,
    record: GraphRecord,
    used: list[ProcessGroup],
    variable_names: list[str],
    arguments: set[int] | None,
) -> GroupUse:
    """Put a graph's groups in the ledger, and have the commit compare these variables' values."""
    settings = {name: variables.effective(name) for name in variable_names}
    registered_by = tuple(name for name, setting in settings.items() if setting.is_on)
    use = record.attached[GroupUse] = GroupUse(weakref.WeakSet(used), registered_by, arguments)
    for outer in scope.lineage():
        outer.settings |= {name: str(setting) for name, setting in settings.items()}
    new = []
    with keepalive.lock:
        for name in [*map(describe, used)] or [_UNNAMED]:
            if (kept := keepalive.find((scope, name))) is None:
                text = f"{name}, graph registration {settings[variables.GRAPH_REGISTER]}"
                info = ResourceInfo("group", text, 0, scope.name)
                kept = keepalive.KeepAlive((scope, name), info, scope, lambda: None)
                new.append(name)
            kept.retain_for(record)
    if new:  # later graphs only list the entry, in their capture.finished
        fields = {"session": scope.name, "graph": record.label}
        events.info("group.held", groups=new, registration=bool(registered_by), **fields)
    return use


def _find_nccl_backend(group: ProcessGroup) -> Any | None:
    """Return the group's NCCL back end, if any. Warn once of each unknown CUDA back end."""
    if isinstance(backend := _torch_compat.backend_of(group, "cuda"), _torch_compat.NCCL_BACKENDS):
        return backend
    name = _torch_compat.configured_backend(group, "cuda")
    if name is not None and name not in (*_NEVER_CAPTURED, *_warned_of):
        _warned_of.add(name)
        message = f"the process-group back end {name!r} is unknown: {OFF_FOR_UNKNOWN_BACKENDS}."
        events.warning("group.unknown", message, backend=name)
    return None
