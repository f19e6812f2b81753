"""Drops a serving engine's graphs, has it run eagerly, and has it capture them again."""

import contextlib
import gc
import traceback
from collections.abc import Iterator
from typing import Protocol

import attrs
from torch.distributed import ProcessGroup

from graphlife.core import events
from graphlife.core.errors import summarize
from graphlife.engine.boots import Boots
from graphlife.engine.votes import Votes


class EngineGraphs(Protocol):
    """What an adapter can do with its engine's graphs, just before a step.

    Each answer must be the same on all ranks, since they act on it without a vote.
    """

    @property
    def groups(self) -> list[ProcessGroup]:
        """Between them, they reach all ranks that run this step. A capture commits in the first."""

    def is_idle(self) -> bool:
        """Return whether no earlier step has left a request in flight."""

    def obstacle(self) -> str | None:
        """Return why this engine cannot capture again, even when it is idle."""

    def serve_eagerly(self) -> None:
        """Make the engine replay no graph until `capture`. Repeatable."""

    def stop_compiled_code(self) -> None:
        """Stop compiled code that would not notice a parameter's new shape, strides or dtype."""

    def capture(self) -> None:
        """Capture all graphs as the boot did, in one transaction, and spare the KV cache."""


@attrs.define
class Recapture:
    """All ranks must make the same calls.

    Attributes:
        is_pending: The engine serves eagerly, and `capture_if_idle` has yet to end that.
        is_running: The engine is capturing for `capture_if_idle`.
        has_run: It has begun to do so at least once.
        has_dropped: The engine serves eagerly, whether or not it can capture again.
    """

    _boots: Boots
    _votes: Votes
    is_pending: bool = False
    is_running: bool = False
    has_run: bool = False
    has_dropped: bool = False

    @property
    def transaction_name(self) -> str:
        return "recapture" if self.is_running else "boot"

    def drop(self, engine: EngineGraphs, reason: str) -> None:
        """Release the graphs with all that they hold, and have the engine serve eagerly."""
        graphs = self._boots.count_graphs().total()
        message = f"dropping {graphs} graphs, and serving eagerly until a recapture: {reason}"
        events.warning("adapter.dropped", message, reason=reason, graphs=graphs)
        self._release(engine)
        self.is_pending = self.has_dropped = True

    def capture_if_idle(self, engine: EngineGraphs) -> bool:
        """Capture again, and return whether that succeeded. After a failure, stay eager."""
        if obstacle := engine.obstacle():
            self.is_pending = False
            message = f"serving eagerly, and so more slowly, until a restart: {obstacle}."
            events.warning("adapter.eager", message, reason=obstacle)
            return False
        if not engine.is_idle():
            return False
        self.is_pending = False
        with collecting_garbage():
            self._release(engine)  # the engine itself may have captured some since the drop
            is_captured = self._try_capture(engine)
            if not is_captured:
                self._votes.is_unanimous("the recovery", engine.groups[0], True)
                self._release(engine)
        self.has_dropped = not is_captured
        return is_captured

    def _release(self, engine: EngineGraphs) -> None:
        self._boots.wait_for_owners()
        engine.serve_eagerly()
        self._boots.close_owners()

    def _try_capture(self, engine: EngineGraphs) -> bool:
        self.is_running = self.has_run = True
        try:
            engine.capture()
        except Exception as error:  # noqa: BLE001 - the next vote raises if a rank cannot go on
            reason = f"the recapture failed with {summarize(error)}"
            message = f"serving eagerly, and so more slowly, until a restart: {reason}"
            events.error("adapter.eager", message, reason=reason, trace=traceback.format_exc())
            return False
        finally:
            self.is_running = False
        graphs = self._boots.count_graphs()
        is_lazy = not graphs and self._boots.is_in_use()
        message = f"serving with {'lazy capture' if is_lazy else f'{graphs.total()} new graphs'}."
        events.warning("adapter.recaptured", message, graphs=graphs)
        return True


@contextlib.contextmanager
def collecting_garbage() -> Iterator[None]:
    """Afterwards, free the dropped graph runners: cycles, which the engine may have frozen."""
    was_frozen = gc.get_freeze_count()
    try:
        yield
    finally:
        gc.unfreeze()
        gc.collect()
        if was_frozen:
            gc.freeze()
