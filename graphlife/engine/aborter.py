"""Frees a rank whose device waits for a peer that has left."""

from graphlife.core import events
from graphlife.core.deadline import in_background
from graphlife.core.device import Device
from graphlife.core.scope import Scope
from graphlife.engine.communicators import Natives
from graphlife.nccl import hangs, teardown

_STUCK = 3.0
"""Seconds after a failure until a busy device is taken to wait for such a peer."""

LAST_WAIT = 10.0
"""Seconds for each wait of an engine that is ending. It kills a rank that takes much longer."""


class Rescue:
    """Once it has aborted, the engine can serve no more."""

    def __init__(self, natives: Natives) -> None:
        self.has_aborted = False
        self._natives = natives

    def if_failed(self, scope: Scope) -> None:
        if scope.abort is not None:
            self.unstick({scope.device}, min(_STUCK, scope.timeout))
            for outer in scope.lineage():
                outer.timeout = self.patience(outer.timeout)

    def patience(self, timeout: float) -> float:
        """A kernel that is not NCCL's outlasts the abort, and may never end."""
        return min(timeout, LAST_WAIT) if self.has_aborted else timeout

    def abort_natives(self) -> None:
        """Start aborting the engine's own NCCL communicators, all at once."""
        for abort in self._natives.take_aborts():
            in_background(abort)

    def unstick(self, devices: set[Device], patience: float) -> None:
        """NCCL's kernels wait for ever, and the engine's next wait for the device would too."""
        if not self.has_aborted and hangs.device_is_hung(devices, patience):
            self.has_aborted = True
            self.abort_natives()
            teardown.abort_all("its kernel may wait for a rank that has left")
            events.warning("adapter.aborted", "aborting the engine's NCCL, as the device is stuck.")
