"""Traces a graph on the CPU, whose recorded operators say exactly what it points at."""

from collections.abc import Callable, Collection, Sequence
from typing import cast

from graphlife.audit.footprint import Footprint
from graphlife.audit.targets import Pinned, Target, Traced
from graphlife.core.auditing import Finding
from graphlife.core.capture import Capture
from graphlife.core.manifest import Item
from graphlife.core.owner import Owner
from graphlife.devices.cpu.recording import CpuRecording
from graphlife.resources import holds


class Trace:
    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._recording = cast(CpuRecording, capture.recording)

    def read(self) -> None:
        pass

    def settle(self) -> Traced:
        traced = self.abandon()
        traced.nodes = len(self._recording.steps)
        inputs = [
            pair for pair in self._recording.inputs.values() if pair[0].reference() is not None
        ]
        self._recording.inputs.clear()
        # Loaded weights cannot be resized either, but they stand for what a GPU would own.
        pins = map(
            Pinned, holds.pin(self._capture, [seen._replace(is_owner=True) for seen, _ in inputs])
        )
        operators: dict[Target, str] = {p: op for p, (_, op) in zip(pins, inputs, strict=True)}
        traced.uses, traced.witness = set(operators), lambda target: (operators[target], True)
        return traced

    def abandon(self) -> Traced:
        return Traced(outputs=self._recording.outputs)


def guard(survivors: list[Footprint]) -> Callable[[], None]:
    """Resetting one graph takes nothing from another."""
    return lambda: None


def bytes_in(pools: Collection[object]) -> int:
    """There are no pools."""
    return 0


class Slumber:
    """The CPU's memory cannot be paused, so there is nothing to keep."""

    def __init__(self, owners: Sequence[Owner]) -> None:
        pass

    def begin(self) -> None:
        pass

    register = end = begin

    def restore(self) -> list[Item]:
        return []


def losses(owner: Owner) -> list[Finding]:
    return []
