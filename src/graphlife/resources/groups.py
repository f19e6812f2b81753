"""Which graphs hold which process groups. NCCL will not end a group while such a graph lives."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from graphlife.core import events
from graphlife.core.capture import Capture
from graphlife.core.graph import Graph
from graphlife.core.ledger import Entry, ResourceInfo
from graphlife.devices.cpu.recording import CpuRecording
from graphlife.devices.patches import Method, Patches
from graphlife.resources import holds, nccl_variable

GROUP = "group"
_UNNAMED = "NCCL outside torch.distributed"


@attrs.frozen(eq=False)
class Use:
    """A graph that holds collectives.

    Attributes:
        groups: Empty if it has NCCL's kernels from a communicator that is not torch's.
        is_registered: Whether NCCL's graph registration was on.
        words: What its NCCL kernels were passed, if the audit has read them.
    """

    graph: Graph
    entry: Entry
    groups: weakref.WeakSet[ProcessGroup]
    is_registered: bool
    words: set[int] | None

    def __str__(self) -> str:
        return f"graph {self.graph.label!r} of {self.entry.info.owner!r}"


observers: list[Callable[[Use], None]] = []
_uses: dict[Graph, Use] = {}
_messaged: list[set[ProcessGroup]] = []


def uses() -> list[Use]:
    return list(_uses.copy().values())  # a finaliser may end one at any time


def use_of(graph: Graph) -> Use | None:
    return _uses.get(graph)


def describe(group: ProcessGroup) -> str:
    ranks = dist.distributed_c10d._world.pg_group_ranks.get(group, ())
    return f"group {group.group_name!r} of ranks {list(ranks)}" if ranks else "a process group"


def nccl_backends() -> dict[ProcessGroup, Any]:
    """Of the groups that torch lists."""
    if not dist.is_nccl_available():
        return {}
    cuda, listed = torch.device("cuda"), list(dist.distributed_c10d._world.pg_map)
    found = {group: group._get_backend(cuda) for group in listed if cuda in group._device_types}
    # TORCH_DISTRIBUTED_DEBUG=DETAIL puts a wrapper around each.
    return {g: getattr(b, "wrapped_pg", b) for g, b in found.items() if b.name() == "nccl"}


def is_nccl_connected() -> bool:
    return any(backend._is_initialized() for backend in nccl_backends().values())


@contextlib.contextmanager
def follow(capture: Capture) -> Iterator[None]:
    is_cpu = isinstance(capture.recording, CpuRecording)
    backends = {} if is_cpu else nccl_backends()
    before = {group: b._get_sequence_number_for_group() for group, b in backends.items()}
    messaged: set[ProcessGroup] = set()
    with _noting_messages(messaged) if backends else contextlib.nullcontext():
        yield
    used = [
        group
        for group, backend in backends.items()
        if group in messaged or backend._get_sequence_number_for_group() != before[group]
    ]
    used = [group for group in used if group.size() > 1]  # else NCCL only copies
    if used or capture.nccl_words:
        nccl_variable.freeze()
    if isinstance(capture.recording, CpuRecording):
        used = list(dict.fromkeys(capture.recording.groups))
    if capture.entry is not None and (used or capture.nccl_words):
        _hold(capture, capture.entry, used)


def _hold(capture: Capture, entry: Entry, used: list[ProcessGroup]) -> None:
    owner, graph, setting = capture.owner, capture.graph, nccl_variable.in_force()
    use = _uses[graph] = Use(graph, entry, weakref.WeakSet(used), setting.is_on, capture.nccl_words)
    entry.on_close.append(lambda: _uses.pop(graph))
    for outer in owner.lineage():
        outer.settings[nccl_variable.NAME] = str(setting)
    names = [*map(describe, used)] or [_UNNAMED]
    with holds.lock:
        for name in names:
            key, text = (owner, name), f"{name}, graph registration {setting}"
            info = ResourceInfo(GROUP, text, 0, owner.name)
            (holds.find(key) or holds.Hold(key, info, owner, _nothing)).serve(graph, entry.on_close)
    fields = {"session": owner.name, "graph": graph.label}
    events.info("group.held", groups=names, registration=setting.is_on, **fields)
    for observer in observers:
        observer(use)


def _nothing() -> None:
    pass


def _message(original: Method, group: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
    for messaged in _messaged:
        messaged.add(group)
    return original(group, *args, **kwargs)


_patches = Patches({(ProcessGroup, "send"): _message, (ProcessGroup, "recv"): _message})


@contextlib.contextmanager
def _noting_messages(messaged: set[ProcessGroup]) -> Iterator[None]:
    """torch counts a group's collectives, but shows no count of its sends and receives."""
    _messaged.append(messaged)
    try:
        with _patches.applied():
            yield
    finally:
        _messaged[:] = (other for other in _messaged if other is not messaged)
