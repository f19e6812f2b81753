"""Has an engine's graphs checked against its eager steps. The adapter supplies each `Step`."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from graphlife.core.capture import without_number
from graphlife.core.graph import GraphRecord
from graphlife.core.scope import current_scope
from graphlife.parity.checked import CheckedGraph
from graphlife.parity.step import Step

__all__ = ["EngineGraph", "GraphChecks", "Step"]


class EngineGraph(CheckedGraph):
    notes: Any = None
    """Whatever the adapter has to remember of this graph."""


class GraphChecks:
    """One rank's checked graphs, which ``find`` returns by a key that the adapter chooses."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, EngineGraph] = {}
        self.find: Callable[[Hashable], EngineGraph | None] = self._graphs.get

    @contextlib.contextmanager
    def capturing(self, key: Hashable) -> Iterator[None]:
        """Take the graphs that the block captures as the pieces of one step, until they end.

        All ranks of the innermost session must run each such step.
        """
        scope = current_scope()
        count = scope.graph_count if scope else 0
        yield
        if scope is None or any(outer.is_disposable for outer in scope.lineage()):
            return
        newest = itertools.islice(reversed(scope.graphs.values()), scope.graph_count - count)
        records: list[GraphRecord] = [*newest][::-1]
        if records:
            label = without_number(records[0].label)
            graph = self._graphs[key] = EngineGraph(scope, label, records, scope.ranks)
            records[0].on_end.append(functools.partial(self._forget, key, graph))

    def request(self, reason: str) -> None:
        """Have the next replay of every graph checked."""
        for graph in list(self._graphs.values()):
            graph.request(reason)

    def _forget(self, key: Hashable, graph: EngineGraph) -> None:
        if self._graphs.get(key) is graph:
            del self._graphs[key]
