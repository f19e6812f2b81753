"""What one transaction knows of the memory outside its graphs."""

import operator
import weakref
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch

from graphlife.audit import census
from graphlife.core.owner import Owner
from graphlife.devices.cuda import allocator
from graphlife.devices.cuda.allocator import Block, Blocks, Pool
from graphlife.devices.storages import Sighting

_surveys: weakref.WeakKeyDictionary[Owner, "Survey"] = weakref.WeakKeyDictionary()


class Survey:
    """Lets a capture skip what an earlier one has asked, since engines capture thousands.

    Attributes:
        blocks: The allocator's, as the latest capture began. Those of its own pool may be older.
        tensors: What owns the blocks outside that pool, where that is known.
        padding: Words that the driver does not know, and at which no allocation can start.
    """

    def __init__(self) -> None:
        self.blocks: Blocks
        self.tensors: dict[Block, Sighting] = {}
        self.padding: set[int] = set()
        self._tensorless: set[Hashable] = set()
        self._totals: tuple[object, ...] | None = None
        self._references: list[weakref.ref[torch.UntypedStorage]] = []
        self._addresses: list[int] = []

    @classmethod
    def of(cls, owner: Owner) -> "Survey":
        return _surveys.get(owner.root) or _surveys.setdefault(owner.root, cls())

    def refresh(self, index: int, pool: Pool | None, own: list[Block]) -> list[Any]:
        """Bring it up to date for a capture into ``pool``, which has the used blocks ``own``.

        Returns the storages of `tensors`.
        """
        count, nbytes = allocator.in_use(index)
        totals = index, pool, count - len(own), nbytes - sum(block.size for block in own)
        storages = [*map(operator.call, self._references)]
        if totals == self._totals and self._are_in_place(storages):
            return storages
        is_first, self._totals, self.blocks = self._totals is None, totals, Blocks()
        outside = [block for block in self.blocks.all if block.is_active and block.pool != pool]
        self.tensors = self.find(outside, owner_of, search=is_first)
        self._references = [seen.reference for seen in self.tensors.values()]
        self._addresses = [seen.address for seen in self.tensors.values()]
        return [*map(operator.call, self._references)]

    def find(
        self,
        wanted: Collection[Any],
        look_up: Callable[[Any], Sighting | None],
        *,
        search: bool = True,
        on_host: bool = False,
    ) -> dict[Any, Sighting]:
        """Look among the known tensors, then the young, and then, if ``search``, among all."""
        found = {key: look_up(key) for key in wanted}
        scans: list[Callable[[], object]] = [lambda: census.scan_young(0, 1)]
        if search:
            scans.append(lambda: census.scan_all(on_host=on_host))
        for scan in scans:
            missing = [key for key, seen in found.items() if seen is None]
            if not self._tensorless.issuperset(missing):
                scan()
                found.update((key, look_up(key)) for key in missing)
        if search:
            self._tensorless.update(key for key, seen in found.items() if seen is None)
        return {key: seen for key, seen in found.items() if seen is not None}

    def _are_in_place(self, storages: list[Any]) -> bool:
        try:
            return [*map(torch.UntypedStorage.data_ptr, storages)] == self._addresses
        except (TypeError, RuntimeError):  # one is gone, or torch will not give its address
            return False


def owner_of(block: Block) -> Sighting | None:
    seen = census.at(block.address)
    return seen if seen is not None and seen.is_owner else None
