"""Finds out whether a weight update has left an engine's graphs stale, and then replaces them.

An update only announces itself. The ranks vote before the next step, so an update in many buckets
costs one vote and at most one recapture, and a tensor that is put back in time costs none.
"""

from collections.abc import Iterable

import attrs
from torch import nn

from graphlife.audit import changes
from graphlife.core.deadline import DEFAULT_TIMEOUT
from graphlife.core.findings import Finding
from graphlife.core.identity import global_rank
from graphlife.core.scope import current_scope
from graphlife.core.settings import Mode, default_mode
from graphlife.engine.boots import Boots
from graphlife.engine.checks import GraphChecks
from graphlife.engine.recapture import EngineGraphs, Recapture
from graphlife.engine.sleep import Sleep
from graphlife.engine.votes import Votes
from graphlife.engine.weights import Weights

_STALE, _RESHAPED = "stale", "reshaped"


@attrs.define
class WeightUpdates:
    _boots: Boots
    _votes: Votes
    _sleep: Sleep
    _recapture: Recapture
    _checks: GraphChecks
    _weights: Weights = attrs.Factory(Weights)
    _earlier_findings: set[Finding] | None = None  # set from an announcement until its vote
    _is_everywhere: bool = False  # whether all ranks are known to have that announcement
    _changes_seen: int = 0

    def remember(self, models: Iterable[nn.Module]) -> None:
        """Note the models whose graphs the engine has just captured."""
        self._weights, self._changes_seen = Weights(models), changes.count

    def announce(self, *, on_every_rank: bool = True) -> None:
        """Have the next step look for stale graphs. Call it before whatever may change weights."""
        self._is_everywhere |= on_every_rank
        if self._earlier_findings is None:
            self._earlier_findings = set(self._findings())

    def is_due(self) -> bool:
        """Return whether the next step needs `before_step`. This is all that a healthy one runs."""
        return (
            self._earlier_findings is not None
            or self._recapture.is_pending
            or self._changes_seen != changes.count
        )

    def before_step(self, engine: EngineGraphs) -> None:
        if self._sleep.is_asleep or current_scope() is not None:
            return
        has_changed = self._changes_seen != changes.count
        if self._is_everywhere:
            self._vote(engine, None)
        elif self._earlier_findings is not None or (has_changed and engine.is_idle()):
            # A trainer in this process may have changed only some ranks' weights, or none. So only
            # a stale rank comes to the vote, where it waits but briefly for the others.
            if self._faults():
                self._vote(engine, DEFAULT_TIMEOUT)
            self._earlier_findings, self._changes_seen = None, changes.count
        if self._recapture.is_pending and self._recapture.capture_if_idle(engine):
            self._start_over()

    def _start_over(self) -> None:
        self._weights, self._changes_seen = self._weights.again(), changes.count

    def _vote(self, engine: EngineGraphs, timeout: float | None) -> None:
        faults = self._votes.merge("the weight update", engine.groups, self._faults, timeout)
        self._earlier_findings, self._is_everywhere = None, False
        if _RESHAPED in faults:
            engine.stop_compiled_code()
        if _STALE in faults:
            self._recapture.drop(engine, faults[_STALE])
        self._checks.request("a weight update")
        self._start_over()

    def _faults(self) -> dict[str, str]:
        """Return why this rank's graphs are stale, and which parameter has another layout."""
        moved, reshaped = self._weights.changes()
        reasons = [each.message for each in self._findings() if self._is_stale(each)]
        reasons += (f"{name} has another dtype, shape or strides." for name in reshaped)
        if default_mode() is Mode.OFF:  # nothing says which tensors the graphs read
            reasons += (f"{name} has been replaced." for name in moved)
        faults = {_RESHAPED: reshaped[0]} if reshaped else {}
        if reasons and self._boots.is_in_use():
            faults[_STALE] = f"on rank {global_rank()}, {reasons[0]}"
        return faults

    def _is_stale(self, finding: Finding) -> bool:
        """A tensor that the update has dropped counts too: its successor may have other values."""
        earlier = self._earlier_findings
        is_new = earlier is not None and finding not in earlier
        return finding.is_stale or (finding.kind == "orphaned" and is_new)

    def _findings(self) -> list[Finding]:
        return [finding for boot in self._boots.sessions for finding in boot.verify()]
