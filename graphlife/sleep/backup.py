"""Restores the contents of graphs' pools after a pause, and reports other buffers' losses."""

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
    contents: Contents  # as the pause left them


@attrs.define
class _Losses:
    unwritten: dict[Block, _Loss] = attrs.Factory(dict)
    warned: set[Block] = attrs.Factory(set)


class PoolBackup:
    """Copies the used blocks of graphs' pools to the host, and takes checksums of other buffers.

    Weights and caches are too large to copy, and a program often means to replace them.
    """

    def __init__(self, graphs: list[PausableMemory], before: PageMap) -> None:
        self._before = before
        self._users: dict[Block, list[tuple[PausableMemory, int]]] = {}
        self._lost: dict[Block, Contents] = {}
        pools = {memory.record.backend.pool for memory in graphs}
        for user in graphs:
            for address in user.buffers:
                block = before.blocks.at(address)
                if block and block.is_active and (user.scope.reports_losses or block.pool in pools):
                    self._users.setdefault(block, []).append((user, address))
        mapped = [block for block in self._users if before.allocation(block.address)]
        self._checksums = contents_of(mapped)
        self._copies = {block: words_of(block).cpu() for block in mapped if block.pool in pools}

    def restore(self, now: PageMap) -> None:
        """Restore the pools' blocks that came back as zeros, and note other zeroed blocks as lost.

        New pages are zeroed, so the program wrote anything else. In a pool, that too is reported.
        """
        remaining = (block for block in self._users if _still_exists(block, now))
        moved = [block for block in remaining if self._before.has_moved(block.address, now)]
        self._lost = {}
        for block, found in contents_of(moved).items():
            if found.is_blank and block in self._copies:
                words_of(block).copy_(self._copies[block])
            elif found != self._checksums.get(block) and (found.is_blank or block in self._copies):
                self._lost[block] = found
        for device in {block.device for block in moved}:
            torch.cuda.current_stream(device).synchronize()  # graphs may replay on any stream

    def report(self) -> None:
        by_scope: dict[Scope, dict[Block, _Loss]] = {}
        for block, found in self._lost.items():
            for user, address in reversed(self._users[block]):
                if user.record.is_live and user.scope.reports_losses:
                    by_scope.setdefault(user.scope, {})[block] = _loss(user, address, block, found)
        for scope, lost in by_scope.items():
            _log(scope, lost)


def losses(scope: Scope) -> list[Finding]:
    """Return a finding for each lost buffer that the program has not written since."""
    if scope.state is State.SUSPENDED or not (known := scope.attached.find(_Losses)):
        return []
    if known.unwritten and not scope.device.is_capturing():
        scope.device.synchronize(Deadline(scope.timeout))
        now = PageMap()
        mapped = [b for b in known.unwritten if _still_exists(b, now) and now.allocation(b.address)]
        found = contents_of(mapped)
        known.unwritten = {b: v for b, v in known.unwritten.items() if found.get(b) == v.contents}
    live = {record.label for record in scope.live_graphs()}
    return [loss.finding for loss in known.unwritten.values() if loss.finding.graph in live]


def _still_exists(block: Block, now: PageMap) -> bool:
    return now.blocks.at(block.address) == block


def _loss(user: PausableMemory, address: int, block: Block, found: Contents) -> _Loss:
    record, buffer, nbytes = user.record, user.describe(address), block.requested
    is_blank = found.is_blank
    what = "lost its contents in a pause" if is_blank else "changed while it was suspended"
    message = (
        f"{record} points at {buffer}, which {what}. Write it before the next replay, "
        "or have the memory saver back it up."
    )
    finding = Finding("lost", record.owner, record.label, None, buffer, nbytes, is_blank, message)
    return _Loss(finding, found)


def _log(scope: Scope, lost: dict[Block, _Loss]) -> None:
    """Log the losses. Warn only once of each buffer, since every sleep drops a KV cache."""
    known = scope.attached.setdefault(_Losses, _Losses())
    known.unwritten |= lost
    new = [loss.finding for block, loss in lost.items() if block not in known.warned]
    known.warned.update(lost)
    nbytes = sum(block.requested for block in lost)
    fields = {"session": scope.name, "buffers": len(lost), "nbytes": nbytes}
    if new:
        more = f" verify() lists {len(new) - 1} more." if len(new) > 1 else ""
        events.warning("memory.lost", new[0].message + more, **fields)
    else:
        events.info("memory.lost", **fields)
