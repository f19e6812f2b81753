"""Counts the steps of a runner or of an engine's graph manager, and records the eager ones."""

import contextlib
import enum
from collections.abc import Iterator

from graphlife.core.consensus.manifest import Ranks
from graphlife.core.device import Device
from graphlife.core.scope import current_scope
from graphlife.monitor.record import Batches
from graphlife.monitor.recorder import Recorder
from graphlife.monitor.usage import Call, CapturedCalls, counts


class Reason(enum.StrEnum):
    """Why a step runs eagerly. The last stands for all of an engine's own reasons."""

    TOO_LARGE = "too_large"
    NOT_CAPTURED = "not_captured"
    SKIPPED = "skipped"
    RETIRED = "retired"
    DROPPED = "dropped"
    NO_GRAPH = "no_graph"

    @classmethod
    def of_missing_size(cls, failures: int) -> "Reason":
        return cls.SKIPPED if failures else cls.NOT_CAPTURED


class Steps:
    """The steps of one owner, which these ``ranks`` run together."""

    def __init__(self, recorder: Recorder, owner: str, device: Device, ranks: Ranks) -> None:
        self._recorder, self._owner = recorder, owner
        self._track = recorder.track(owner, "", device, ranks)

    def count_replay(self, mode: str, rows: int, graph_rows: int) -> None:
        if (batches := counts.batches.get((self._owner, mode))) is None:
            batches = counts.batches[self._owner, mode] = Batches()
        batches.sizes[rows] = batches.sizes.get(rows, 0) + 1
        batches.rows += rows
        batches.padding += graph_rows - rows

    def begin_eager(self, reason: Reason) -> None:
        """It lasts until the recorder's `end`, or else until this thread's next launch."""
        counts.eager[self._owner, reason.value] += 1
        self._recorder.begin(self._track)

    @contextlib.contextmanager
    def eager(self, reason: Reason) -> Iterator[None]:
        self.begin_eager(reason)
        try:
            yield
        finally:
            self._recorder.end()


def count_call(call: Call) -> None:
    """Count a collective now, or at each replay of the graph that is being captured."""
    scope = current_scope()
    if scope is not None and scope.capture is not None:
        scope.capture.attached.setdefault(CapturedCalls, CapturedCalls())[call] += 1
    else:
        counts.calls[call] += 1
