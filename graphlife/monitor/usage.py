"""Counts what this process has served, for its flight record and its metrics.

The serving thread adds to these counts, and the monitor's thread reads copies of them.
"""

import collections
import os
from collections.abc import Mapping

import attrs

from graphlife.monitor.record import Batches, Usage

MOST_GRAPHS = 4096
"""Of those whose replays are listed."""

Call = tuple[str, bool]
"""A kind of collective, and whether graphlife's kernels took it."""


class CapturedCalls(collections.Counter[Call]):
    """Attached to a graph while it is captured: the engine's collectives in it."""


@attrs.define
class Tally:
    """The launches under one name. A graph that is captured again goes on counting."""

    count: int = 0
    _calls: Mapping[Call, int] = attrs.Factory(dict)  # in each replay since `_since`
    _since: int = 0
    _earlier: collections.Counter[Call] = attrs.Factory(collections.Counter)

    def set_calls(self, calls: Mapping[Call, int]) -> None:
        self._earlier, self._calls, self._since = self.total_calls(), calls, self.count

    def total_calls(self) -> collections.Counter[Call]:
        replays, total = self.count - self._since, self._earlier.copy()
        total.update({call: count * replays for call, count in self._calls.items()})
        return total


@attrs.define
class Counts:
    """All counts of one process.

    Attributes:
        launches: By owner and label. An owner's eager steps have no label.
        batches: The steps that a graph ran, by owner and mode.
        eager: The other steps, by owner and reason.
        calls: An engine's collectives outside graphs.
    """

    launches: dict[tuple[str, str], Tally] = attrs.Factory(dict)
    batches: dict[tuple[str, str], Batches] = attrs.Factory(dict)
    eager: collections.Counter[tuple[str, str]] = attrs.Factory(collections.Counter)
    calls: collections.Counter[Call] = attrs.Factory(collections.Counter)
    is_partial: bool = False

    def tally_of(self, owner: str, label: str) -> Tally:
        if (owner, label) not in self.launches and len(self.launches) >= MOST_GRAPHS:
            self.is_partial = True
            return Tally()
        return self.launches.setdefault((owner, label), Tally())

    def usage(self) -> Usage:
        found = Usage(is_partial=self.is_partial)
        for (owner, label), tally in self.launches.copy().items():
            if label:
                found.replays.setdefault(owner, {})[label] = tally.count
        for (owner, mode), batches in self.batches.copy().items():
            found.batches.setdefault(owner, {})[mode] = batches
        for (owner, reason), count in dict(self.eager).items():
            found.eager.setdefault(owner, {})[reason] = count
        return found


counts = Counts()
os.register_at_fork(after_in_child=lambda: Counts.__init__(counts))
