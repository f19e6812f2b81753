"""Finds the outputs of discarded captures that the program still holds."""

from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from graphlife.core.findings import Finding
from graphlife.core.ledger import next_serial
from graphlife.core.scope import Scope
from graphlife.core.storages import StorageRef


@attrs.frozen(eq=False)
class CaptureOutputs:
    """The memory of one capture, or of one generation of a workspace.

    Attributes:
        lineage: The serials of its scope and of those around it.
    """

    owner: str
    lineage: frozenset[int]
    graph: str
    storages: list[StorageRef]
    pools: set[Any]
    serial: int = attrs.field(factory=next_serial)

    def findings(self) -> list[Finding]:
        maker = f"graph {self.graph!r}" if self.graph else "a workspace"
        return [
            Finding(
                "leaked",
                self.owner,
                self.graph,
                None,
                str(seen),
                seen.nbytes,
                True,
                f"{seen.nbytes} bytes did not come back from {maker} of {self.owner!r}: the "
                f"program still holds {seen}. Drop it; a local or a traceback may have it.",
            )
            for seen in self.storages
            if seen.reference() is not None
        ]


class _Remembered(list[CaptureOutputs]):
    """What one scope's captures have made, oldest first."""


_discarded: list[CaptureOutputs] = []


def outputs_of(
    scope: Scope, graph: str, storages: list[StorageRef], pools: set[Any]
) -> CaptureOutputs:
    lineage = frozenset(outer.serial for outer in scope.lineage())
    return CaptureOutputs(scope.name, lineage, graph, storages, pools)


def remember(scope: Scope, graph: str, storages: list[StorageRef], pools: set[Any]) -> None:
    if not scope.is_watch:  # which never rolls back
        remembered = scope.attached.setdefault(_Remembered, _Remembered())
        remembered.append(outputs_of(scope, graph, storages, pools))


def take(scopes: Sequence[Scope], since: int) -> list[CaptureOutputs]:
    """Stop remembering what these scopes have made after the serial ``since``, and return it."""
    taken = []
    for inner in (inner for scope in scopes for inner in scope.tree()):
        remembered = inner.attached.find(_Remembered)
        while remembered and remembered[-1].serial > since:
            taken.append(remembered.pop())
    return sorted(taken, key=lambda made: made.serial)


def discard(taken: Iterable[CaptureOutputs]) -> None:
    """Have `findings` list what the program keeps of these outputs."""
    _discarded[:] = [
        made
        for made in [*_discarded, *taken]
        if any(seen.reference() is not None for seen in made.storages)
    ]


def findings(scope: Scope) -> list[Finding]:
    ours = (made for made in list(_discarded) if scope.serial in made.lineage)
    return [finding for made in ours for finding in made.findings()]
