"""What discarded captures made, and the program still holds."""

from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from graphlife.core.auditing import Finding
from graphlife.core.ledger import next_serial
from graphlife.core.owner import Owner
from graphlife.devices.storages import Sighting


@attrs.frozen(eq=False)
class Made:
    """The memory of one capture, or of one generation of a workspace.

    Attributes:
        lineage: The serials of its owner and of those around it.
    """

    owner: str
    lineage: frozenset[int]
    graph: str
    storages: list[Sighting]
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


_kept: dict[Made, None] = {}
_discarded: list[Made] = []


def made_by(owner: Owner, graph: str, storages: list[Sighting], pools: set[Any]) -> Made:
    lineage = frozenset(outer.serial for outer in owner.lineage())
    return Made(owner.name, lineage, graph, storages, pools)


def remember(made: Made) -> None:
    _kept[made] = None


def take(owners: Sequence[Owner], since: int) -> list[Made]:
    """Stop remembering what these owners have made after the serial ``since``, and return it."""
    serials = {owner.serial for owner in owners}
    taken = [made for made in list(_kept) if made.serial > since and made.lineage & serials]
    for made in taken:
        del _kept[made]
    return taken


def discard(taken: Iterable[Made]) -> None:
    """From now on, `findings` lists what is left of these."""
    _discarded[:] = [
        made
        for made in [*_discarded, *taken]
        if any(seen.reference() is not None for seen in made.storages)
    ]


def findings(owner: Owner) -> list[Finding]:
    ours = (made for made in list(_discarded) if owner.serial in made.lineage)
    return [finding for made in ours for finding in made.findings()]
