"""Hooks into the replays and the end of a ``torch.cuda.CUDAGraph`` that other code owns."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from graphlife import _torch_compat
from graphlife.core.graph import ReplayChecks

_Graph = torch.cuda.CUDAGraph


def attach(graph: _Graph, checks: ReplayChecks, on_end: Callable[[], None]) -> Callable[[], None]:
    """Run ``checks`` before each replay, and call ``on_end`` once the graph is reset or dropped.

    Returns what stops that.
    """
    return (_by_hooks if _torch_compat.HAS_GRAPH_HOOKS else _by_class)(graph, checks, on_end)


def _by_hooks(graph: Any, checks: ReplayChecks, on_end: Callable[[], None]) -> Callable[[], None]:
    checking = graph.register_replay_start_hook(checks.run)
    ending = graph.register_destroy_callback(on_end)

    def stop() -> None:
        checking.remove()
        ending.remove()

    return stop


def _by_class(
    graph: _Graph, checks: ReplayChecks, on_end: Callable[[], None]
) -> Callable[[], None]:
    """Before torch 2.14 there are no hooks, so the graph is given a subclass."""
    base: Any = type(graph)
    references = [weakref.ref(graph, lambda _: on_end())]
    vars(graph).update(_graphlife_checks=checks, _graphlife_on_end=on_end)
    graph.__class__ = _checked_subclass(base, _torch_compat.launcher(graph))

    def stop() -> None:
        if references and (graph := references.pop()()) is not None:
            graph.__class__ = base
            del vars(graph)["_graphlife_checks"], vars(graph)["_graphlife_on_end"]

    return stop


@functools.cache
def _checked_subclass(base: type[_Graph], launch: Callable[[_Graph], None]) -> type[_Graph]:
    """Override in a subclass, not on the instance, so that a bound method keeps its graph alive."""

    def replay(graph: Any) -> None:
        # A method that was bound before the graph left the ledger finds no checks.
        if (checks := getattr(graph, "_graphlife_checks", None)) is not None:
            checks.run()
        launch(graph)

    def reset(graph: _Graph) -> None:
        vars(graph).get("_graphlife_on_end", functools.partial(base.reset, graph))()

    return type(base.__name__, (base,), {"__slots__": (), "replay": replay, "reset": reset})
