"""What graphs' memory held before a pause: put back if it is in their pools, else reported."""

from typing import NamedTuple

import attrs
import torch

from graphlife.core import events
from graphlife.core.deadline import Deadline
from graphlife.core.findings import Finding
from graphlife.core.scope import Scope, State
from graphlife.devices.cuda.allocator import Block
from graphlife.devices.cuda.pages import Contents, contents_of, words_of
from graphlife.sleep.pausable import PageMap, PausableMemory


class _Loss(NamedTuple):
    finding: Finding
    left: Contents


@attrs.define
class _Losses:
    unwritten: dict[Block, _Loss] = attrs.Factory(dict)
    told: set[Block] = attrs.Factory(set)


class PoolBackup:
    """Weights and caches are too large to copy, and a program often means to replace them."""

    def __init__(self, needs: list[PausableMemory], then: PageMap) -> None:
        self._then = then
        self._users: dict[Block, list[tuple[PausableMemory, int]]] = {}
        self._lost: dict[Block, Contents] = {}
        pools = {each.record.backend.pool for each in needs}
        for each in needs:
            for address in each.buffers:
                block = then.blocks.at(address)
                if block and block.is_active and (each.scope.reports_losses or block.pool in pools):
                    self._users.setdefault(block, []).append((each, address))
        mapped = [block for block in self._users if then.allocation(block.address)]
        self._before = contents_of(mapped)
        self._copies = {block: words_of(block).cpu() for block in mapped if block.pool in pools}

    def restore(self, now: PageMap) -> None:
        """New pages are blank. What holds anything else, the program has written since.

        In a graph's pool that would be so unusual that it is reported.
        """
        moved = [
            block
            for block in self._users
            if _is_there(block, now) and self._then.has_moved(block.address, now)
        ]
        self._lost = {}
        for block, found in contents_of(moved).items():
            if found.is_blank and block in self._copies:
                words_of(block).copy_(self._copies[block])
            elif found != self._before.get(block) and (found.is_blank or block in self._copies):
                self._lost[block] = found
        for device in {block.device for block in moved}:
            torch.cuda.current_stream(device).synchronize()  # graphs may replay on any stream

    def report(self) -> None:
        by_scope: dict[Scope, dict[Block, _Loss]] = {}
        for block, left in self._lost.items():
            for each, address in reversed(self._users[block]):
                if each.record.is_live and each.scope.reports_losses:
                    by_scope.setdefault(each.scope, {})[block] = _loss(each, address, block, left)
        for scope, lost in by_scope.items():
            _log(scope, lost)


def losses(scope: Scope) -> list[Finding]:
    """The losses that nothing has been written over."""
    if scope.state is State.SUSPENDED or not (known := scope.attached.find(_Losses)):
        return []
    if known.unwritten and not scope.device.is_capturing():
        scope.device.synchronize(Deadline(scope.timeout))
        now = PageMap()
        there = [b for b in known.unwritten if _is_there(b, now) and now.allocation(b.address)]
        kept = {b for b, found in contents_of(there).items() if found == known.unwritten[b].left}
        known.unwritten = {b: loss for b, loss in known.unwritten.items() if b in kept}
    live = {record.label for record in scope.live_graphs()}
    return [loss.finding for loss in known.unwritten.values() if loss.finding.graph in live]


def _is_there(block: Block, now: PageMap) -> bool:
    return now.blocks.at(block.address) == block


def _loss(needs: PausableMemory, address: int, block: Block, left: Contents) -> _Loss:
    buffer = needs.describe(address)
    fate = "lost its contents in a pause" if left.is_blank else "changed while it was suspended"
    message = (
        f"{needs.record} points at {buffer}, which {fate}. Write it before the next replay, "
        "or have the memory saver back it up."
    )
    names = needs.scope.name, needs.record.label
    return _Loss(
        Finding("lost", *names, None, buffer, block.requested, left.is_blank, message), left
    )


def _log(scope: Scope, lost: dict[Block, _Loss]) -> None:
    """A cache is dropped in every sleep, so a buffer is worth only one warning."""
    known = scope.attached.setdefault(_Losses, _Losses())
    known.unwritten |= lost
    new = [loss.finding for block, loss in lost.items() if block not in known.told]
    known.told.update(lost)
    nbytes = sum(block.requested for block in lost)
    fields = {"session": scope.name, "buffers": len(lost), "nbytes": nbytes}
    if new:
        more = f" verify() lists {len(new) - 1} more." if len(new) > 1 else ""
        events.warning("memory.lost", new[0].message + more, **fields)
    else:
        events.info("memory.lost", **fields)
