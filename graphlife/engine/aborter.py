"""Aborts NCCL when this rank's device hangs in a collective that a peer has left."""

import attrs

from graphlife.core import events
from graphlife.core.device import Device
from graphlife.core.scope import Scope
from graphlife.engine.communicators import EngineCommunicators
from graphlife.nccl import hangs, teardown

_HANG_TIMEOUT = 3.0
"""Seconds after a failure until a busy device counts as hung."""

EXIT_TIMEOUT = 10.0
"""Seconds for each wait of an engine that is exiting. It kills a rank that takes much longer."""


@attrs.define
class NcclAborter:
    communicators: EngineCommunicators
    has_aborted: bool = False  # after which the engine cannot serve

    def abort_if_failed(self, scope: Scope) -> None:
        if scope.abort is not None:
            self.abort_if_hung({scope.device}, min(_HANG_TIMEOUT, scope.timeout))
            for outer in scope.lineage():
                outer.timeout = self.limit(outer.timeout)

    def abort_if_hung(self, devices: set[Device], timeout: float) -> None:
        """Abort all of NCCL, whose kernels would block the engine's next synchronize for ever."""
        if not self.has_aborted and hangs.device_is_hung(devices, timeout):
            self.has_aborted = True
            self.communicators.start_aborts()
            teardown.abort_all("its kernel may wait for a rank that has left")
            events.warning("adapter.aborted", "aborting the engine's NCCL, as the device is hung.")

    def limit(self, timeout: float) -> float:
        """Shorten a timeout after an abort, since a kernel that is not NCCL's may still hang."""
        return min(timeout, EXIT_TIMEOUT) if self.has_aborted else timeout
