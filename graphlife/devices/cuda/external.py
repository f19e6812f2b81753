"""Puts the graphs that other code captures with ``torch.cuda.CUDAGraph`` in the ledger.

torch is patched only while a CUDA ``CaptureSession`` or a watch is open. Without a watch, calls
from a thread that has no session pass straight through.
"""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import torch

from graphlife import _torch_compat
from graphlife.core import capture, events, interrupts
from graphlife.core.classes import with_subclasses
from graphlife.core.errors import UsageError
from graphlife.core.graph import GraphRecord
from graphlife.core.interrupts import shielded
from graphlife.core.ledger import Entry
from graphlife.core.patches import Method, Patches
from graphlife.core.scope import Scope, current_scope
from graphlife.devices.cuda import allocator, graph_hooks, repair
from graphlife.devices.cuda.graph import CudaGraph, OwnTorchGraph
from graphlife.devices.cuda.nodes import GraphNodes
from graphlife.devices.cuda.streams import current_stream

_Graph = torch.cuda.CUDAGraph
_MODE = "capture_error_mode"


class _ExternalCudaGraph(CudaGraph):
    """A graph that other code captures. It is held strongly during the capture, then weakly.

    Attributes:
        torch_end: ``capture_end``, or ``capture_end_pre`` if the graph's maker calls that.
        error: What its ``torch.cuda.graph`` block has raised.
    """

    is_external = True

    def __init__(
        self, index: int, graph: _Graph, begin: Callable[[Any], None], pool: object
    ) -> None:
        super().__init__(index, pool)
        self.stream = current_stream(index)
        self.torch_end = _patches.original(_Graph, "capture_end")
        self.error: BaseException | None = None
        self._capturing: _Graph | None = graph
        self._begin: Callable[[Any], None] | None = begin
        self._graph = weakref.ref(graph)
        self._detach: Callable[[], None] = lambda: None

    def begin(self) -> None:
        begin, self._begin = self._begin, None
        if begin is not None:
            self._begin_capture(begin)

    def end(self) -> Callable[[], None]:
        graph = cast(_Graph, self._capturing)
        self._end_capture(graph, functools.partial(self.torch_end, graph))
        self._capturing = None
        return self._replay

    def abort(self) -> None:
        graph, self._capturing, self.error = self._capturing, None, None
        if graph is not None:
            _captures.pop(graph, None)  # or the repair's own end would be taken for the maker's
            self._abandon_capture(graph, functools.partial(self.torch_end, graph))

    def reset(self) -> None:
        self._detach()
        self.nodes = GraphNodes()
        if (graph := self._graph()) is not None:
            graph.reset()

    def attach(self, graph: _Graph, record: GraphRecord, entry: Entry) -> None:
        """End the entry if the graph's maker drops or resets it, and check the maker's replays."""

        def end() -> None:
            self.reset()  # first, since NCCL's groups and retained storages may go with the entry
            entry.retire()
            entry.close()

        self._detach = graph_hooks.attach(graph, record, end)

    def _replay(self) -> None:
        if (graph := self._graph()) is not None:
            type(graph).replay(graph)


class _Capture(NamedTuple):
    scope: Scope
    record: GraphRecord
    backend: _ExternalCudaGraph


_captures: weakref.WeakKeyDictionary[_Graph, _Capture] = weakref.WeakKeyDictionary()
_pools_without_graphs: set[allocator.Pool] = set()
_prepared: set[int] = set()
"""The ids of the graphs whose ``torch.cuda.graph`` block is being entered."""


def may_hold_memory() -> bool:
    """Return whether an external graph, in use or garbage, could be keeping a pool alive."""
    allocator.empty_caches()
    pools = allocator.private_pools()
    if allocator.is_readable() and pools <= _pools_without_graphs:
        return False
    classes = [cls for cls in with_subclasses(_Graph) if not issubclass(cls, OwnTorchGraph)]
    graphs = (found for found in gc.get_referrers(*classes) if type(found) in classes)
    if any(map(repair.has_ended, graphs)):
        return True
    _pools_without_graphs.update(pools)
    return False


def _cuda_scope() -> Scope | None:
    scope = current_scope()
    return scope if scope is not None and scope.device.name.type == "cuda" else None


_watch_scopes: list[Callable[[], Scope]] = []


@contextlib.contextmanager
def adopting(get_scope: Callable[[], Scope]) -> Iterator[None]:
    """While entered, a graph that no session owns goes to the scope that ``get_scope`` gives."""
    _watch_scopes.append(get_scope)
    try:
        with intercepting():
            yield
    finally:
        _watch_scopes.remove(get_scope)


def _watch_scope() -> Scope | None:
    scope = _watch_scopes[-1]() if _watch_scopes else None
    if scope is not None and scope.capture is not None:
        message = (
            f"a graph is not watched, since the capture of {scope.capture.label!r} is running."
        )
        events.warning("watch.skipped", message)
        return None
    return scope


def _take_running(graph: _Graph) -> _Capture | None:
    found = _captures.pop(graph, None)
    return found if found is not None and found.scope.capture is found.record else None


@shielded
def _capture_begin(
    original: Method, graph: _Graph, pool: object = None, *args: Any, **kwargs: Any
) -> None:
    if isinstance(graph, OwnTorchGraph) or (scope := _cuda_scope() or _watch_scope()) is None:
        original(graph, pool, *args, **kwargs)
        return
    if (index := torch.cuda.current_device()) != scope.device.name.index:
        raise UsageError(
            f"a graph is being captured on cuda:{index}, but {scope.name!r} is on "
            f"{scope.device.name}. Capture it in a nested CaptureSession with that device."
        )
    if not scope.is_watch and id(graph) not in _prepared:
        capture.prepare(scope, "a foreign graph")
    if scope.is_attempting and not args and kwargs.get(_MODE, "global") == "global":
        kwargs[_MODE] = "thread_local"  # a server's other threads wait for events meanwhile
    backend = _ExternalCudaGraph(index, graph, lambda p: original(graph, p, *args, **kwargs), pool)
    record = capture.begin(scope, capture.external_label(scope), backend)
    _captures[graph] = _Capture(scope, record, backend)


@shielded
def _capture_end(original: Method, graph: _Graph) -> None:
    if (running := _take_running(graph)) is None:
        original(graph)
        return
    scope, record, backend = running
    if backend.error is not None:
        capture.discard(scope, record, backend.error)
    else:
        backend.torch_end = original
        backend.attach(graph, record, capture.finish(scope, record))


@shielded
def _block_enter(original: Method, block: torch.cuda.graph) -> Any:
    if (scope := _cuda_scope()) is None:
        return original(block)
    # Before torch waits for the device, which has no deadline and would spoil a running capture.
    capture.prepare(scope, "a foreign graph")
    scope.wait_for_device()
    restore_stream = scope.device.save_stream()
    _prepared.add(id(block.cuda_graph))
    try:
        entered = original(block)
        if (interrupt := interrupts.take()) is not None:
            raise interrupt
    except BaseException as error:
        if (running := _take_running(block.cuda_graph)) is not None:
            capture.discard(running.scope, running.record, error)
        restore_stream()
        raise
    finally:
        _prepared.discard(id(block.cuda_graph))
    return entered


@shielded
def _block_exit(original: Method, block: torch.cuda.graph, *raised: Any) -> Any:
    """Discard the graph after an error. torch would keep half of it, or hide that error."""
    if (running := _captures.get(block.cuda_graph)) is None:
        return original(block, *raised)
    error = running.backend.error = raised[1] if raised else None
    try:
        return original(block, *raised)  # its capture_end discards the graph after an error
    except BaseException as failure:
        if _take_running(block.cuda_graph) is not None:
            capture.discard(running.scope, running.record, error or failure)
        block.stream_ctx.__exit__(None, None, None)
        if error is None or not isinstance(failure, Exception):
            raise
        error.add_note(f"The end of its torch.cuda.graph block failed too: {failure}")
        return None


_patches = Patches(
    {
        (_Graph, "capture_begin"): _capture_begin,
        (_Graph, "capture_end"): _capture_end,
        **({(_Graph, "capture_end_pre"): _capture_end} if _torch_compat.HAS_GRAPH_HOOKS else {}),
        (torch.cuda.graph, "__enter__"): _block_enter,
        (torch.cuda.graph, "__exit__"): _block_exit,
    }
)
intercepting = _patches.applied
