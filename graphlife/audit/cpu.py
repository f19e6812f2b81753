"""Traces a graph on the CPU, whose recorded operators say exactly what it points at."""

from collections.abc import Callable, Collection
from typing import cast

from graphlife.audit.buffers import BufferRef, Retained, TraceResult
from graphlife.core import keepalive
from graphlife.core.graph import GraphRecord
from graphlife.core.scope import Scope
from graphlife.devices.cpu.graph import CpuGraph


class Trace:
    def __init__(self, scope: Scope, record: GraphRecord) -> None:
        self._scope, self._record = scope, record
        self._backend = cast(CpuGraph, record.backend)

    def finish(self) -> TraceResult:
        traced = self.abandon()
        traced.nodes = len(self._backend.steps)
        inputs = [pair for pair in self._backend.inputs.values() if pair[0].reference() is not None]
        self._backend.inputs.clear()
        # Loaded weights cannot be resized either, but they stand for what a GPU would own.
        refs = [seen._replace(is_owner=True) for seen, _ in inputs]
        retained = map(Retained, keepalive.retain(self._scope, self._record, refs))
        operators: dict[BufferRef, str] = {
            p: op for p, (_, op) in zip(retained, inputs, strict=True)
        }
        traced.uses, traced.source_of = set(operators), lambda buffer: (operators[buffer], True)
        return traced

    def abandon(self) -> TraceResult:
        return TraceResult(outputs=self._backend.outputs)


def protect_shared_blocks(going: Collection[object]) -> Callable[[], None]:
    """Resetting one graph takes nothing from another."""
    return lambda: None


def bytes_in(pools: Collection[object]) -> int:
    """There are no pools."""
    return 0
