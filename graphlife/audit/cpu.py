"""Traces a graph on the CPU, whose recorded operators say exactly what it points at."""

from collections.abc import Callable, Collection, Sequence
from typing import cast

from graphlife.audit.buffers import BufferRef, Retained, TraceResult
from graphlife.audit.references import GraphReferences
from graphlife.core import keepalive
from graphlife.core.capture import Capture
from graphlife.core.consensus.manifest import Item
from graphlife.core.findings import Finding
from graphlife.core.scope import Scope
from graphlife.devices.cpu.graph import CpuGraph


class Trace:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._backend = cast(CpuGraph, capture.backend)

    def read(self) -> None:
        pass

    def settle(self) -> TraceResult:
        traced = self.abandon()
        traced.nodes = len(self._backend.steps)
        inputs = [pair for pair in self._backend.inputs.values() if pair[0].reference() is not None]
        self._backend.inputs.clear()
        # Loaded weights cannot be resized either, but they stand for what a GPU would own.
        pins = map(
            Retained,
            keepalive.pin(self._capture, [seen._replace(is_owner=True) for seen, _ in inputs]),
        )
        operators: dict[BufferRef, str] = {p: op for p, (_, op) in zip(pins, inputs, strict=True)}
        traced.uses, traced.witness = set(operators), lambda target: (operators[target], True)
        return traced

    def abandon(self) -> TraceResult:
        return TraceResult(outputs=self._backend.outputs)


def guard(survivors: list[GraphReferences]) -> Callable[[], None]:
    """Resetting one graph takes nothing from another."""
    return lambda: None


def bytes_in(pools: Collection[object]) -> int:
    """There are no pools."""
    return 0


class SleepState:
    """The CPU's memory cannot be paused, so there is nothing to keep."""

    def __init__(self, scopes: Sequence[Scope]) -> None:
        pass

    def begin(self) -> None:
        pass

    register = end = begin

    def restore(self) -> list[Item]:
        return []


def losses(scope: Scope) -> list[Finding]:
    return []
