"""Which graphs hold which process groups. NCCL will not end a group while such a graph lives."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import attrs
from torch.distributed import ProcessGroup

from graphlife import _torch_compat
from graphlife.core import events, keepalive
from graphlife.core.capture import Capture
from graphlife.core.graph import Graph
from graphlife.core.ledger import Entry, ResourceInfo
from graphlife.devices.cpu.graph import CpuGraph
from graphlife.nccl import collectives, variables
from graphlife.nccl.variables import GRAPH_REGISTER, LOCAL_REGISTER

GROUP = "group"
OFF_FOR_UNKNOWN_BACKENDS = (
    "graphs are not released before such a group ends, a hung one is not aborted, "
    "and suspend() does not know what it registers"
)
_UNNAMED = "NCCL outside torch.distributed"
_NEVER_CAPTURED = ("gloo", "fake")


@attrs.frozen(eq=False)
class GroupUse:
    """A graph that holds collectives.

    Attributes:
        groups: Empty if it has NCCL's kernels from a communicator that is not torch's.
        registered_by: The variables of NCCL's, on at its capture, that register its buffers.
        words: What its NCCL kernels were passed, if the audit has read them.
    """

    graph: Graph
    entry: Entry
    groups: weakref.WeakSet[ProcessGroup]
    registered_by: tuple[str, ...]
    words: set[int] | None

    def __str__(self) -> str:
        return f"graph {self.graph.label!r} of {self.entry.info.owner!r}"


observers: list[Callable[[GroupUse], None]] = []
_uses: dict[Graph, GroupUse] = {}
_backends: weakref.WeakKeyDictionary[ProcessGroup, Any] = weakref.WeakKeyDictionary()
_warned_of: set[str] = set()


def uses() -> list[GroupUse]:
    return list(_uses.copy().values())  # a finaliser may end one at any time


def use_of(graph: Graph) -> GroupUse | None:
    return _uses.get(graph)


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
    """Return the names of this process's back ends for CUDA tensors that graphlife does not know.

    `OFF_FOR_UNKNOWN_BACKENDS` says what their groups go without.
    """
    known = nccl_backends()
    others = (group for group in _torch_compat.process_groups() if group not in known)
    names = {_torch_compat.configured_backend(group, "cuda") for group in others}
    return sorted(name for name in names if name and name not in _NEVER_CAPTURED)


def is_nccl2(backend: object) -> bool:
    """Such a back end registers torch's memory pools with NCCL, graph pools included."""
    return isinstance(backend, _torch_compat.NCCL2_BACKENDS)


@contextlib.contextmanager
def follow(capture: Capture) -> Iterator[None]:
    """Around a capture: tie its graph to the groups that it used."""
    backends = {}
    if isinstance(capture.backend, CpuGraph):
        yield
        used = list(dict.fromkeys(capture.backend.groups))
    else:
        backends = nccl_backends()
        with collectives.noting(capture.scope, backends) as used:
            yield
        used = [group for group in used if group.size() > 1]  # else NCCL only copies
    if not used and not capture.nccl_arguments:
        return
    variables = [GRAPH_REGISTER]
    if any(is_nccl2(backends.get(group)) for group in used):
        variables.append(LOCAL_REGISTER)
    if backends or capture.nccl_arguments:
        for name in variables:
            variables.freeze(name)
    if capture.entry is not None:
        _hold(capture, capture.entry, used, variables)


def _find_nccl_backend(group: ProcessGroup) -> Any | None:
    """Warn, once for each name, if the group has a back end that is unknown instead."""
    if isinstance(backend := _torch_compat.backend_of(group, "cuda"), _torch_compat.NCCL_BACKENDS):
        return backend
    name = _torch_compat.configured_backend(group, "cuda")
    if name is not None and name not in (*_NEVER_CAPTURED, *_warned_of):
        _warned_of.add(name)
        message = f"the process-group back end {name!r} is unknown: {OFF_FOR_UNKNOWN_BACKENDS}."
        events.warning("group.unknown", message, backend=name)
    return None


def _hold(capture: Capture, entry: Entry, used: list[ProcessGroup], variables: list[str]) -> None:
    scope, graph = capture.scope, capture.graph
    settings = {name: variables.in_force(name) for name in variables}
    registered_by = tuple(name for name, setting in settings.items() if setting.is_on)
    use = _uses[graph] = GroupUse(
        graph, entry, weakref.WeakSet(used), registered_by, capture.nccl_arguments
    )
    entry.on_close.append(lambda: _uses.pop(graph))
    for outer in scope.lineage():
        outer.settings |= {name: str(setting) for name, setting in settings.items()}
    new = []
    with keepalive.lock:
        for name in [*map(describe, used)] or [_UNNAMED]:
            if (hold := keepalive.find((scope, name))) is None:
                text = f"{name}, graph registration {settings[GRAPH_REGISTER]}"
                info = ResourceInfo(GROUP, text, 0, scope.name)
                hold = keepalive.KeepAlive((scope, name), info, scope, _nothing)
                new.append(name)
            hold.serve(graph, entry.on_close)
    if new:  # a later graph's capture.finished lists the same entry
        fields = {"session": scope.name, "graph": graph.label}
        events.info("group.held", groups=new, registration=bool(registered_by), **fields)
    for observer in observers:
        observer(use)


def _nothing() -> None:
    pass
