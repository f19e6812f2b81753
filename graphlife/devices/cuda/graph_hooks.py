"""Hooks into the replays and the end of a ``torch.cuda.CUDAGraph`` that other code owns."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from graphlife import _torch_compat
from graphlife.core.graph import GraphRecord, launch_observed

_Graph = torch.cuda.CUDAGraph


def attach(graph: _Graph, record: GraphRecord, on_end: Callable[[], None]) -> Callable[[], None]:
    """Run the record's checks and observer at each replay, and ``on_end`` at a reset or drop.

    Returns what stops that.
    """
    return (_by_hooks if _torch_compat.HAS_GRAPH_HOOKS else _by_class)(graph, record, on_end)


def _by_hooks(graph: Any, record: GraphRecord, on_end: Callable[[], None]) -> Callable[[], None]:
    handles = [graph.register_replay_start_hook(record.checks.run)]
    if (observer := record.observer) is not None:
        handles.append(graph.register_replay_start_hook(observer.before))
        handles.append(graph.register_replay_end_hook(observer.after))
    handles.append(graph.register_destroy_callback(on_end))

    def stop() -> None:
        for handle in handles:
            handle.remove()

    return stop


def _by_class(graph: _Graph, record: GraphRecord, on_end: Callable[[], None]) -> Callable[[], None]:
    """Before torch 2.14 there are no hooks, so the graph is given a subclass."""
    base: Any = type(graph)
    references = [weakref.ref(graph, lambda _: on_end())]
    vars(graph).update(_graphlife_hooks=(record.checks, record.observer), _graphlife_on_end=on_end)
    graph.__class__ = _checked_subclass(base, _torch_compat.launcher(graph))

    def stop() -> None:
        if references and (graph := references.pop()()) is not None:
            graph.__class__ = base
            del vars(graph)["_graphlife_hooks"], vars(graph)["_graphlife_on_end"]

    return stop


@functools.cache
def _checked_subclass(base: type[_Graph], launch: Callable[[_Graph], None]) -> type[_Graph]:
    """Override in a subclass, not on the instance, so that a bound method keeps its graph alive."""

    def replay(graph: Any) -> None:
        # A method that was bound before the graph left the ledger finds no checks.
        checks, observer = getattr(graph, "_graphlife_hooks", (None, None))
        if checks is not None:
            checks.run()
        launch_observed(observer, functools.partial(launch, graph))

    def reset(graph: _Graph) -> None:
        vars(graph).get("_graphlife_on_end", functools.partial(base.reset, graph))()

    return type(base.__name__, (base,), {"__slots__": (), "replay": replay, "reset": reset})
