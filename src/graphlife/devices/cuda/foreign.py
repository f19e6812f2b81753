"""Puts the graphs that other code captures with ``torch.cuda.CUDAGraph`` in the ledger.

torch is patched only while a CUDA ``CaptureSession`` or a watch is open. Without a watch, calls
from a thread that has no session pass straight through.
"""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch

from graphlife.core import events, interrupts
from graphlife.core.capture import Capture, foreign_label, prepare
from graphlife.core.classes import with_subclasses
from graphlife.core.errors import UsageError
from graphlife.core.graph import Graph
from graphlife.core.interrupts import shielded
from graphlife.core.ledger import Entry
from graphlife.core.owner import Owner, current_owner
from graphlife.devices.cuda import allocator, repair
from graphlife.devices.cuda.allocator import reserved_bytes
from graphlife.devices.cuda.recording import OwnGraph, as_pool, launcher
from graphlife.devices.patches import Method, Patches

_Graph = torch.cuda.CUDAGraph


class _ForeignRecording:
    """Holds its graph strongly during the capture, and weakly after it."""

    def __init__(self, graph: _Graph, begin: Callable[[Any], None], pool: object) -> None:
        self.nbytes = 0
        self.capturing: _Graph | None = graph
        self._begin: Callable[[Any], None] | None = begin
        self.pool = as_pool(pool)
        self.stream = torch.cuda.current_stream()
        self._reserved_before = reserved_bytes(self.stream.device_index)
        self._graph = weakref.ref(graph)
        self._class: Any = type(graph)
        self._launch: Callable[[_Graph], None]
        self._torch_end = _patches.original(_Graph, "capture_end")

    def begin(self) -> None:
        begin, self._begin = self._begin, None
        if begin is not None:
            self.pool = repair.begin_capture(begin, self.pool)

    def end(self) -> Callable[[], None]:
        self._torch_end(self.capturing)
        graph, self.capturing = cast(_Graph, self.capturing), None
        self._launch, self.pool = launcher(graph), graph.pool()
        self.nbytes = max(0, reserved_bytes(self.stream.device_index) - self._reserved_before)
        return self._replay

    def abort(self) -> None:
        graph, self.capturing = self.capturing, None
        if graph is not None:
            repair.abandon_capture(graph, functools.partial(self._torch_end, graph), self.stream)

    def reset(self) -> None:
        if (graph := self._graph()) is not None:
            self._graph = weakref.ref(graph)  # without the callback
            graph.__class__ = self._class
            for name in ("_graphlife_alarms", "_graphlife_reset"):
                vars(graph).pop(name, None)
            graph.reset()

    def follow(self, graph: _Graph, handle: Graph, entry: Entry) -> None:
        """End the entry if the graph's maker drops or resets it, and check the maker's replays."""

        def ended(_: object = None) -> None:
            entry.retire()
            entry.close()

        def reset() -> None:
            self.reset()
            ended()

        self._graph = weakref.ref(graph, ended)
        vars(graph).update(_graphlife_alarms=handle._alarms, _graphlife_reset=reset)
        graph.__class__ = _followed(self._class, self._launch)

    def _replay(self) -> None:
        if (graph := self._graph()) is not None:
            self._launch(graph)


@functools.cache
def _followed(base: type[_Graph], launch: Callable[[_Graph], None]) -> type[_Graph]:
    """A subclass, not instance attributes, so that a kept bound method keeps its graph alive."""

    def replay(graph: Any) -> None:
        """`Graph.replay`, spelt out: each further call would cost a tenth of a microsecond."""
        try:
            alarms = graph._graphlife_alarms
        except AttributeError:  # a method that was bound before the graph left the ledger
            alarms = ()
        for word, check in alarms:
            if word.value:
                check()
        launch(graph)

    def reset(graph: _Graph) -> None:
        vars(graph).get("_graphlife_reset", functools.partial(base.reset, graph))()

    return type(base.__name__, (base,), {"__slots__": (), "replay": replay, "reset": reset})


_captures: weakref.WeakKeyDictionary[_Graph, tuple[Capture, _ForeignRecording]] = (
    weakref.WeakKeyDictionary()
)
_pools_without_graphs: set[allocator.Pool] = set()


def may_hold_memory() -> bool:
    """Whether a graph of other code's, in use or garbage, could be keeping a pool alive."""
    allocator.empty_caches()
    pools = allocator.private_pools()
    if allocator.is_readable() and pools <= _pools_without_graphs:
        return False
    classes = [cls for cls in with_subclasses(_Graph) if not issubclass(cls, OwnGraph)]
    graphs = (found for found in gc.get_referrers(*classes) if type(found) in classes)
    if any(map(repair.has_ended, graphs)):
        return True
    _pools_without_graphs.update(pools)
    return False


def _cuda_owner() -> Owner | None:
    owner = current_owner()
    return owner if owner is not None and owner.device.name.type == "cuda" else None


_adopters: list[Callable[[], Owner]] = []


@contextlib.contextmanager
def adopting(adopter: Callable[[], Owner]) -> Iterator[None]:
    """While entered, a graph that no session owns goes to the owner that ``adopter`` gives."""
    _adopters.append(adopter)
    try:
        with watching():
            yield
    finally:
        _adopters.remove(adopter)


def _adopter() -> Owner | None:
    owner = _adopters[-1]() if _adopters else None
    if owner is not None and owner.capture is not None:
        message = (
            f"a graph is not watched, since the capture of {owner.capture.label!r} is running."
        )
        events.warning("watch.skipped", message)
        return None
    return owner


def _take_running(graph: _Graph) -> tuple[Capture, _ForeignRecording] | None:
    found = _captures.pop(graph, None)
    return found if found is not None and found[0].is_running else None


@shielded
def _capture_begin(
    original: Method, graph: _Graph, pool: object = None, *args: Any, **kwargs: Any
) -> None:
    if isinstance(graph, OwnGraph) or (owner := _cuda_owner() or _adopter()) is None:
        original(graph, pool, *args, **kwargs)
        return
    if (index := torch.cuda.current_device()) != owner.device.name.index:
        raise UsageError(
            f"a graph is being captured on cuda:{index}, but {owner.name!r} is on "
            f"{owner.device.name}. Capture it in a nested CaptureSession with that device."
        )
    if not owner.is_watch:
        prepare(owner, "a foreign graph")
    recording = _ForeignRecording(graph, lambda p: original(graph, p, *args, **kwargs), pool)
    capture = Capture(owner, foreign_label(owner), recording)
    capture.begin()
    _captures[graph] = (capture, recording)


@shielded
def _capture_end(original: Method, graph: _Graph) -> None:
    if (running := _take_running(graph)) is None:
        original(graph)
    else:
        capture, recording = running
        recording.follow(graph, capture.graph, capture.finish())


@shielded
def _block_enter(original: Method, block: torch.cuda.graph) -> Any:
    if (owner := _cuda_owner()) is None:
        return original(block)
    # Before torch waits for the device, which has no deadline and would spoil a running capture.
    prepare(owner, "a foreign graph")
    owner.wait_for_device()
    restore_stream = owner.device.save_stream()
    try:
        entered = original(block)
        if (interrupt := interrupts.take()) is not None:
            raise interrupt
    except BaseException as error:
        if (running := _take_running(block.cuda_graph)) is not None:
            running[0].discard(error)
        restore_stream()
        raise
    return entered


@shielded
def _block_exit(original: Method, block: torch.cuda.graph, *raised: Any) -> Any:
    """torch would keep half a graph after an error, or hide that error and stay on its stream."""
    if block.cuda_graph not in _captures:
        return original(block, *raised)
    error = raised[1] if raised else None
    try:
        if error is None:
            return original(block, *raised)
        if (running := _take_running(block.cuda_graph)) is not None:
            running[0].discard(error)
        return None
    finally:
        block.stream_ctx.__exit__(None, None, None)


_patches = Patches(
    {
        (_Graph, "capture_begin"): _capture_begin,
        (_Graph, "capture_end"): _capture_end,
        (torch.cuda.graph, "__enter__"): _block_enter,
        (torch.cuda.graph, "__exit__"): _block_exit,
    }
)
watching = _patches.applied
