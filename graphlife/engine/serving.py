"""Has one rank of an engine watched from its boot to its shutdown, and counts its steps."""

import contextlib
import sys
from collections.abc import Callable, Iterator

import torch
from torch.distributed import ProcessGroup

from graphlife.core import events
from graphlife.core.consensus.manifest import Ranks
from graphlife.core.consensus.store_group import store_group_of
from graphlife.core.scope import current_scope
from graphlife.devices.selection import resolve
from graphlife.monitor import metrics
from graphlife.monitor.monitor import Monitor, monitor
from graphlife.monitor.steps import Reason, Steps

__all__ = ["Reason", "Serving", "current_owner", "metrics"]


class Serving:
    """It counts nothing before `start`, or while a session is open.

    Attributes:
        reason: Why graphlife itself has kept the running step from a graph, if it has.
        is_counting: The adapter clears it for the extra steps of a check.
    """

    def __init__(
        self, stall: float | None, device: torch.device, has_dropped: Callable[[], bool]
    ) -> None:
        """``has_dropped`` tells whether the engine's graphs are gone after a weight update."""
        self._has_dropped = has_dropped
        self.reason: Reason | None = None
        self.is_counting = False
        self._stall, self._device = stall, device
        self._monitor: Monitor | None = None
        self._ranks: Ranks = ()
        self._steps: dict[str, Steps] = {}
        self._undo = contextlib.ExitStack()

    def start(self, tp_group: ProcessGroup, replica: int) -> None:
        """Call it as the boot ends. ``replica`` is the engine's data-parallel rank."""
        if self._stall is None or self._monitor is not None:
            return
        found = self._monitor = monitor()
        self._ranks = tuple(sorted(store_group_of(tp_group, "the engine").ranks))
        if metrics.is_wanted():
            exporter = metrics.Exporter(found, replica)
            events.observers.append(exporter.note)
            self._undo.callback(events.observers.remove, exporter.note)
            found.listeners.append(exporter.update)
            self._undo.callback(found.listeners.remove, exporter.update)
        found.hold(self, self._stall)
        self._undo.callback(found.release, self)
        self.is_counting = True

    def count_replay(self, owner: str, mode: str, rows: int, graph_rows: int) -> None:
        if steps := self._steps_of(owner):
            steps.count_replay(mode, rows, graph_rows)

    def begin_eager(self, owner: str, reason: Reason) -> None:
        """``reason`` counts unless graphlife has one of its own."""
        reason, self.reason = (
            self.reason or (Reason.DROPPED if self._has_dropped() else reason),
            None,
        )
        if steps := self._steps_of(owner):
            steps.begin_eager(reason)

    def end_step(self) -> None:
        """End the launch that is still open: an eager step, or pieces whose last has not run.

        Call it from a ``finally``, since a step that raises may have met a device fault.
        """
        self.reason = None
        if self._monitor is not None:
            self._monitor.recorder.end()
        if sys.exception() is not None:
            self.look_for_fault()

    def look_for_fault(self) -> None:
        """Call it as an error passes. After a fault, freeing a pinned tensor aborts the process."""
        if self._monitor is not None:
            self._monitor.look_for_fault()

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        self.is_counting = False
        with self._undo, self._monitor.closing() if self._monitor else contextlib.nullcontext():
            yield

    def _steps_of(self, owner: str) -> Steps | None:
        if not self.is_counting or self._monitor is None or current_scope() is not None:
            return None
        if owner not in self._steps:
            device = resolve(self._device, "the engine")
            self._steps[owner] = Steps(self._monitor.recorder, owner, device, self._ranks)
        return self._steps[owner]


def current_owner() -> str | None:
    """Return the full name of the innermost open session."""
    return scope.name if (scope := current_scope()) else None
