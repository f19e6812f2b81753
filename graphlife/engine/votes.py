"""Waits and votes that give up when a peer has failed, where the engine's own would hang."""

from collections.abc import Callable, Iterable
from typing import Any

import attrs
import torch
from torch.distributed import ProcessGroup

from graphlife._session import CaptureSession
from graphlife.core import events
from graphlife.core.errors import GraphlifeError
from graphlife.core.scope import State, current_scope
from graphlife.core.settings import Mode
from graphlife.engine.aborter import NcclAborter
from graphlife.engine.boots import Boots


@attrs.frozen
class Votes:
    _device: torch.device
    _timeout: float
    _boots: Boots
    _aborter: NcclAborter

    def synchronize(self) -> None:
        """Wait for the device before the engine does, and raise if a peer has failed."""
        scope = current_scope()
        if scope is not None and len(scope.root.ranks) > 1 and not scope.device.is_capturing():
            try:
                scope.wait_for_device()
            finally:  # abort now, since the engine may synchronize while the error unwinds
                self._aborter.abort_if_failed(scope)

    def synchronize_after(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run a forward pass and `synchronize`: a warm-up's NCCL may wait for a failed rank."""
        result = forward(*args, **kwargs)
        self.synchronize()
        return result

    def barrier(self, purpose: str, ranks: Iterable[int] | None = None) -> bool:
        """Wait for ``ranks``; by default for all, which must also have the same graphs.

        Returns False at once if the open session does not include them all, or there is none.
        """
        if (scope := current_scope()) is None:
            return False
        among = tuple(sorted(scope.ranks if ranks is None else ranks))
        if not set(among) <= set(scope.ranks):
            return False
        self.synchronize()
        scope.agree(purpose, ranks=among, compare=ranks is None)
        return True

    def is_unanimous(self, question: str, group: ProcessGroup, answer: bool) -> bool:
        """Vote between transactions. All ranks raise if one of them can no longer serve."""

        def checked_answer() -> bool:
            is_broken = any(boot.state is State.BROKEN for boot in self._boots.sessions)
            if is_broken or self._aborter.has_aborted:
                raise GraphlifeError(
                    "a failed capture has left this rank's device or its collectives unusable. "
                    "Restart the engine."
                )
            return answer

        return all(self.gather(question, group, checked_answer).values())

    def recover(self, group: ProcessGroup, old: CaptureSession | None) -> bool:
        """Vote on whether all ranks can go back to their old graphs after a failed recapture."""
        is_kept = self.is_unanimous("the recovery", group, graphs_are_valid(old))
        way = "with the old graphs" if is_kept else "without graphs"
        events.warning("adapter.recovered", f"decoding goes on {way}.", graphs=is_kept)
        return is_kept

    def gather(self, question: str, group: ProcessGroup, ask: Callable[[], Any]) -> dict[int, Any]:
        """Return every rank's answer, by a vote between transactions."""
        return self._gather(question, group, ask, self._device, self._timeout)

    def merge(
        self,
        question: str,
        groups: Iterable[ProcessGroup],
        ask: Callable[[], dict[str, str]],
        timeout: float | None,
    ) -> dict[str, str]:
        """Merge the answers within each group in turn. For each key, the lowest rank's value wins.

        It does not wait for the GPU, on which a send may wait for another stage's next step.
        """
        timeout, merged = min(timeout or self._timeout, self._timeout), {}
        for group in groups:
            answers = self._gather(question, group, ask, torch.device("cpu"), timeout)
            for rank in sorted(answers, reverse=True):
                merged.update(answers[rank])
            ask = merged.copy
        return merged

    def _gather(
        self,
        question: str,
        group: ProcessGroup,
        ask: Callable[[], Any],
        device: torch.device,
        timeout: float,
    ) -> dict[int, Any]:
        timeout = self._aborter.limit(timeout)
        vote = CaptureSession(question, group=group, device=device, timeout=timeout, audit="off")
        with vote:
            return dict(vote._scope.agree(question, ask()).payloads)


def graphs_are_valid(session: CaptureSession | None) -> bool:
    """Return whether the audit shows that the engine still has all that these graphs point at."""
    if session is None or session.state is not State.COMMITTED:
        return False
    return session._scope.audit is not Mode.OFF and not session.verify()
